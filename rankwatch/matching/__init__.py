"""Matches the ranks' calls of each collective or message, and compares their arguments and times.

`matcher` finds the events that belong together. `compare` looks at their arguments, and `lateness`
and `blocked_time` at their times. For a large job, `summarize` and `settle` do the same with less:
first in the agent, and then in the server. All of it is pure, and needs only NumPy.
"""
