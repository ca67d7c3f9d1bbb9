"""Turns the files that a job left into events."""
