"""What attempts add up to across jobs: each host's faults, and the time that was run and lost."""
