"""Finds the processes that a launcher started as ranks, beside one that has joined its job."""

from rankwatch.client import integrations
from rankwatch.client.agent.collect.process import children_of, environment_of, parent_of
from rankwatch.client.agent.collect.rank import JoinedRank
from rankwatch.client.launch_key import LAUNCHER_RANKS_AND_SIZES, launch_key

_MAX_WRAPPERS = 3  # between a launcher and a rank, such as `rankwatch run` and a shell


def find_siblings(joined: JoinedRank) -> dict[int, int]:
    """Their pids, by rank. Some may have joined too."""
    own = environment_of(joined.process.pid)
    if integrations.rank_in(own) and integrations.master_in(own)[1]:
        variable, launch = "", joined.join.launch
    else:
        # Under mpirun or srun the script sets the rendezvous, which /proc does not show.
        variable, launch = _rank_variable(own, joined), launch_key(own)
    launcher, depth = joined.process.parent, 0
    while variable and depth < _MAX_WRAPPERS and _is_same_rank(launcher, own, variable):
        launcher, depth = parent_of(launcher), depth + 1
    pids = children_of(launcher)
    for _ in range(depth):
        pids = [child for pid in pids for child in _ranks_among(children_of(pid))[:1]]
    found = {}
    for pid in pids:
        environ = environment_of(pid)
        text = environ.get(variable, "") if variable else integrations.rank_in(environ)
        has_rendezvous = variable or integrations.master_in(environ)[1]
        if text.isdecimal() and has_rendezvous and launch_key(environ) == launch:
            found[int(text)] = pid
    return found


def _rank_variable(environ: dict[str, str], joined: JoinedRank) -> str:
    """The variable from which the script took its rank, or an empty text.

    RANK alone will not do: people set it by hand, for several jobs in one shell.
    """
    own = str(joined.rank), str(joined.join.world_size)
    fitting = (
        rank
        for rank, size in LAUNCHER_RANKS_AND_SIZES
        if (environ.get(rank), environ.get(size)) == own and rank != "RANK"
    )
    return next(fitting, "")


def _is_same_rank(pid: int, environ: dict[str, str], variable: str) -> bool:
    return environment_of(pid).get(variable) == environ[variable]


def _ranks_among(pids: list[int]) -> list[int]:
    """Without the server that a `rankwatch run` starts before its command."""
    return [pid for pid in pids if len(pids) == 1 or "RANKWATCH_HOME" in environment_of(pid)]
