"""Reads the health of the GPUs, ports and cgroups that a host's ranks use."""
