"""Reads the memory events and CPU throttling of the ranks' cgroups, in version 1 or 2."""

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from rankwatch.client.agent.collect.hardware.source import (
    Observation,
    RankView,
    read_number,
    read_text,
    rise_of,
)

_NO_LIMIT_BYTES = 1 << 60  # version 1 writes a huge number for "max"
_THROTTLED_SHARE = 0.25  # of the scheduler's periods
_FEWEST_PERIODS = 10
_MANY_RECLAIMS = 100


class Cgroup(NamedTuple):
    path: str
    version: int
    folders: tuple[str, ...]  # its own, then those of the ancestors that we can see


def find_cgroup(root: str, pid: int | str, controller: str) -> Cgroup | None:
    entries = (line.split(":", 2) for line in read_text(root, f"proc/{pid}/cgroup").splitlines())
    paths = {name: each[2] for each in entries if len(each) == 3 for name in each[1].split(",")}
    version = 1 if controller in paths else 2
    path = PurePosixPath(paths.get(controller) or paths.get("", ".."))
    for line in read_text(root, "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        is_ours = filesystem[:1] == ["cgroup2"]
        if version == 1:
            is_ours = filesystem[:1] == ["cgroup"] and controller in filesystem[-1].split(",")
        # A container mounts only a part of the tree, and a path with ".." is outside that.
        if is_ours and path.is_relative_to(mount[3]) and ".." not in path.parts:
            inner = path.relative_to(mount[3])
            top = os.path.join(root, mount[4].lstrip("/"))
            folders = (os.path.normpath(f"{top}/{each}") for each in (inner, *inner.parents))
            return Cgroup(str(path), version, tuple(folders))
    return None


def _counters(folder: str, name: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read_text(folder, name).splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}


class MemoryEvents:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        name = "memory.max" if cgroup.version == 2 else "memory.limit_in_bytes"
        limits = {each: read_number(each, name) or _NO_LIMIT_BYTES for each in cgroup.folders}
        self._limits_bytes = {each: size for each, size in limits.items() if size < _NO_LIMIT_BYTES}
        # Where the controller is not enabled, a cgroup is counted in its nearest ancestor.
        self._file = "memory.events" if cgroup.version == 2 else "memory.oom_control"
        counted = (each for each in cgroup.folders if _counters(each, self._file))
        self.folder = next(counted, "")
        self._events: dict[str, int] = {}
        self._hits: dict[str, int | None] = {}

    def read(self, ranks: list[int]) -> Iterator[Observation]:
        if not self.folder:
            return
        # The kills are read first: a limit is hit before its kill is counted.
        before, self._events = self._events, _counters(self.folder, self._file)
        hits, self._hits = self._hits, {each: self._hits_of(each) for each in self._limits_bytes}
        path = self._cgroup.path
        if kills := rise_of(before.get("oom_kill"), self._events.get("oom_kill")):
            reached = [each for each in hits if rise_of(hits[each], self._hits[each])]
            if reached:
                limit_mib = min(self._limits_bytes[each] for each in reached) / 2**20
                yield Observation("cgroup", path, "memory_limit", f"{limit_mib:,.0f} MiB", ranks)
            else:
                yield Observation("cgroup", path, "oom_kill", f"oom_kill rose by {kills}", ranks)
        if (count := rise_of(before.get("high"), self._events.get("high"))) >= _MANY_RECLAIMS:
            text = f"it passed memory.high {count:,} times"
            yield Observation("cgroup", path, "memory_high", text, ranks)

    def _hits_of(self, folder: str) -> int | None:
        if self._cgroup.version == 2:
            return _counters(folder, self._file).get("oom")
        return sum(read_number(folder, f"memory.{each}failcnt") or 0 for each in ("", "memsw."))


class CpuThrottling:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._quotas = {each: cores for each in cgroup.folders if (cores := self._quota_of(each))}
        self._counts: dict[str, dict[str, int]] = {}

    def read(self, ranks: list[int]) -> Iterator[Observation]:
        for folder, cores in self._quotas.items():
            now = _counters(folder, "cpu.stat")
            before = self._counts.setdefault(folder, now)
            periods, throttled = (
                rise_of(before.get(name), now.get(name)) for name in ("nr_periods", "nr_throttled")
            )
            if periods < _FEWEST_PERIODS:
                continue
            self._counts[folder] = now
            if throttled >= _THROTTLED_SHARE * periods:
                text = f"{cores:g} cores, used up in {throttled / periods:.0%} of the periods"
                yield Observation("cgroup", self._cgroup.path, "cpu_quota", text, ranks)

    def _quota_of(self, folder: str) -> float:
        """In cores, or 0 for none."""
        if self._cgroup.version == 2:
            quota, _, period = read_text(folder, "cpu.max").partition(" ")
        else:
            quota, period = (
                read_text(folder, f"cpu.cfs_{each}_us") for each in ("quota", "period")
            )
        return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else 0


class Cgroups:
    def __init__(self, root: str) -> None:
        self._root = root
        self._placed: set[int] = set()
        self._readers: dict[tuple[str, Cgroup], tuple[MemoryEvents | CpuThrottling, list[int]]] = {}

    def read(self, ranks: Sequence[RankView]) -> Iterator[Observation]:
        for each in ranks:
            if each.rank not in self._placed and not each.has_exited:
                self._place(each)
        for reader, users in self._readers.values():
            yield from reader.read(sorted(users))

    def _place(self, rank: RankView) -> None:
        self._placed.add(rank.rank)
        for controller, reader in (("memory", MemoryEvents), ("cpu", CpuThrottling)):
            if cgroup := find_cgroup(self._root, rank.pid, controller):
                if (controller, cgroup) not in self._readers:
                    self._readers[controller, cgroup] = reader(cgroup), []
                self._readers[controller, cgroup][1].append(rank.rank)
