"""Recognises a mismatch that comes from two threads which share one group."""

import re

import numpy as np

from rankwatch.matching.arrays import varies_by
from rankwatch.matching.buffer import are_collectives
from rankwatch.protocol import tables
from rankwatch.protocol.tables import Table
from rankwatch.server.analysis.state.snapshot import Snapshot


def two_threads_advice(snapshot: Snapshot, sides: list[Table]) -> str:
    """The advice for these sides of one collective if two threads use its group, or else none."""
    names = _threads_of_sides(snapshot, sides) or _threads_of_one_rank(snapshot, sides)
    if not names:
        return ""
    group = snapshot.groups.name(snapshot.groups.index_of(sides[0]["group"][:1])[0])
    return (
        f'Two threads, "{names[0]}" and "{names[1]}", communicate on group {group}, so the order '
        "of its calls depends on which thread comes first. Give each thread a group of its own "
        "from new_group(), or make all the calls on one thread."
    )


def _threads_of_sides(snapshot: Snapshot, sides: list[Table]) -> list[str]:
    """Two threads that made different calls. One thread may have another number on each rank."""
    sites = [int(side["site"][0]) for side in sides]
    for site in sites[1:]:
        names = [snapshot.sites.thread(each) for each in (sites[0], site)]
        differ = all(names) and len({re.sub(r"\d+", "N", name) for name in names}) == 2
        if differ and snapshot.sites.first_difference(sites[0], site):
            return names
    return []


def _threads_of_one_rank(snapshot: Snapshot, sides: list[Table]) -> list[str]:
    """Two threads of a rank whose calls on the group are here, or open, or not yet matched."""
    calls = tables.concatenate([*sides, snapshot.open, snapshot.unmatched], tables.EVENT)
    first = sides[0][0]
    calls = calls.compress(
        (calls["group"] == first["group"]) & (calls["seq"] >= first["seq"]) & are_collectives(calls)
    )
    sites, site_of_call = np.unique(calls["site"], return_inverse=True)
    names = np.array([snapshot.sites.thread(site) or "" for site in sites.tolist()], str)
    names, thread_of_site = np.unique(names, return_inverse=True)
    named = (names != "")[thread_of_site][site_of_call]
    rank, thread = calls["rank"][named], thread_of_site[site_of_call][named]
    _, has_several = varies_by(rank, thread, snapshot.world_size)
    own = thread[rank == has_several.argmax()] if has_several.any() else thread[:0]
    return [str(name) for name in names[np.unique(own)]]
