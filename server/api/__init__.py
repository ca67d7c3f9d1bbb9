"""The HTTP surface: ingest, the REST API and the dashboard's files."""
