"""Kills a hung job's ranks on this host, if the job asked for that and the server orders it."""
