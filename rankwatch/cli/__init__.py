"""The `rankwatch` command."""
