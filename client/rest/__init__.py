"""Reads a server's REST API, for the commands, for scripts and for notebooks."""
