"""Keeps blocks' bytes apart from their index, in segments that are removed whole.

A segment is an object in a bucket, or a partition of PostgreSQL's table `block_data`.
"""
