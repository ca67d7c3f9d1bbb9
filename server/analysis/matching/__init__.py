"""Keeps what matching a job's calls has shown so far: differences, swaps and members' totals."""
