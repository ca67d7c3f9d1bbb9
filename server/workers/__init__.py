"""Runs one server as several processes, for `rankwatch serve --workers N`."""
