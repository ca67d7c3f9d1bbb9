"""How often hosts are asked to report. A batch costs the server as much as a thousand events."""

HUGE_WORLD = 8192  # ranks; one such job takes much of a server
# From so many ranks on, and for a --hang-after that is so long: the period, in seconds.
_PERIODS_S = ((65_536, 10.0, 4.0), (32_768, 10.0, 3.0), (HUGE_WORLD, 6.0, 2.0), (1024, 0.0, 1.0))
_SHORTEST_PERIOD_S = 0.5


def report_period_s(world_size: int, hang_after_s: float, *, is_moving: bool) -> float:
    """A host that has finished nothing reports sooner, so that a hang is not named any later."""
    for ranks, least_hang_after_s, period_s in _PERIODS_S:
        if world_size >= ranks and hang_after_s >= least_hang_after_s:
            return period_s if is_moving else min(max(1.0, period_s - 1), 2.0)
    return _SHORTEST_PERIOD_S
