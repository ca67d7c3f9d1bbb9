"""Follows operations on a GPU, with no wait for the device."""
