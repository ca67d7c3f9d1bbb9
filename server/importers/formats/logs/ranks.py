"""Finds the rank of each logged failure, from its pid, GPU, host, task or local rank.

Pids, PCI addresses and local ranks repeat from host to host. A failure that fits several ranks gets
none, and lists them as suspects.
"""

import re
from collections.abc import Callable, Hashable, Iterable

from rankwatch.server.analysis.offline.log_evidence import (
    LogEvidence,
    LoggedFailure,
    LoggedProcess,
    short_host,
)

_HOUR_US = 3_600_000_000
_DAY_US = 24 * _HOUR_US
_YEAR_US = 365 * _DAY_US


def resolve_ranks(log: LogEvidence) -> None:
    known_hosts = {short_host(each.host) for each in log.processes}
    if not log.has_launcher:
        log.processes += [each for each in log.pod_ranks if each.host not in known_hosts]
    resolver = _Resolver(log)
    log.failures = [each for each in log.failures if not _is_of_another_day(each, log)]
    for failure in log.failures:
        if failure.rank is None:
            resolver.resolve(failure)
    log.processes += [
        LoggedProcess(rank=each.rank, host=each.host)
        for each in log.failures
        if each.rank is not None and each.host and each.is_certain
    ]


def _is_of_another_day(failure: LoggedFailure, log: LogEvidence) -> bool:
    """A kernel log goes back weeks. Time zones may differ, and many logs leave out the year."""
    if failure.source != "kernel" or not failure.has_own_time or not log.times_us:
        return False
    is_other = not _is_between(
        failure.at_us, min(log.times_us) - _DAY_US, max(log.times_us) + _DAY_US
    )
    if is_other:
        log.note("Errors in the kernel log from other days than the job's were left out.")
    return is_other


def _is_of_the_job_s_end(failure: LoggedFailure, log: LogEvidence) -> bool:
    """The job's last line may be its timeout, which comes long after the fault."""
    if not failure.has_own_time or not log.times_us:
        return False
    end_us = max(log.times_us)
    return _is_between(failure.at_us, end_us - _HOUR_US, end_us + _HOUR_US // 6)


def _is_between(at_us: int, first_us: int, last_us: int) -> bool:
    return (at_us - first_us) % _YEAR_US <= last_us - first_us


def _index(
    processes: Iterable[LoggedProcess], key: Callable[[LoggedProcess], Hashable]
) -> dict[Hashable, set[int]]:
    ranks: dict[Hashable, set[int]] = {}
    for each in processes:
        if each.rank is not None and key(each) not in (None, ""):
            ranks.setdefault(key(each), set()).add(each.rank)
    return ranks


class _Resolver:
    def __init__(self, log: LogEvidence) -> None:
        self._log = log
        placed = [*log.processes, *(each for each in log.failures if each.rank is not None)]
        self._by_pid = _index(placed, lambda each: each.pid or None)
        self._by_bus = _index(placed, lambda each: each.bus)
        self._by_host = _index(placed, lambda each: short_host(each.host))
        self._by_task = _index(placed, lambda each: each.task)
        self._with_host = set().union(*self._by_host.values())
        self._host_of_file: dict[str, str] = {}
        self._tasks_are_ranks = self._are_tasks_ranks()

    def resolve(self, failure: LoggedFailure) -> None:
        if failure.source == "kernel":
            ranks = self._of_kernel_line(failure)
        elif failure.pid and (ranks := self._of_pid(failure)):
            pass
        elif failure.local_rank is not None:
            ranks = self._of_local_rank(failure, failure.local_rank)
        elif failure.task is not None and self._tasks_are_ranks:
            ranks = {failure.task}
        elif failure.task is not None and failure.source == "scheduler":
            ranks = self._by_task.get(failure.task) or self._of_host(failure.host)
        elif failure.source == "scheduler" and failure.blame in ("memory", "hardware"):
            ranks = self._of_host(failure.host)
        else:
            return
        if len(ranks) == 1:
            (failure.rank,) = ranks
        elif ranks:
            failure.suspects = frozenset(ranks)

    def _of_host(self, host: str) -> set[int]:
        """The ranks on a host or in a pod, or else those in the files that are named after it."""
        if not host or (ranks := self._by_host.get(short_host(host), set())):
            return ranks if host else set()
        files = self._log.ranks_by_file.items()
        return set().union(*(ranks for path, ranks in files if _names(path, host)))

    def _on_host(self, ranks: set[int], host: str) -> set[int]:
        """Drops the ranks that are known to be elsewhere. A pod's name is not its node's."""
        host = self._log.hosts_by_address.get(host, host)
        own = self._by_host.get(short_host(host))
        return ranks & own if own else ranks

    def _of_pid(self, failure: LoggedFailure) -> set[int]:
        ranks = self._on_host(self._by_pid.get(failure.pid, set()), failure.host)
        return ranks & self._log.ranks_by_file.get(failure.line.file, set()) or ranks

    def _of_kernel_line(self, failure: LoggedFailure) -> set[int]:
        if (path := failure.line.file) not in self._host_of_file:
            named = [str(host) for host in self._by_host if _names(path, str(host))]
            self._host_of_file[path] = named[0] if len(named) == 1 else ""
        failure.host = failure.host or self._host_of_file[path]
        by_pid = self._on_host(self._by_pid.get(failure.pid, set()), failure.host)
        by_bus = self._on_host(self._by_bus.get(failure.bus, set()), failure.host)
        if not by_pid and not _is_of_the_job_s_end(failure, self._log):
            failure.may_be_old = bool(by_bus)
            return set()
        # A lost GPU is reported under the pid of whichever process touched it.
        ranks = by_pid & by_bus or by_bus or by_pid
        # Hosts have the same PCI addresses, so the line must be known to be of the rank's host.
        is_of_a_known_host = short_host(failure.host) in self._by_host
        is_whole_job = len(self._with_host) >= max(self._log.world_sizes, default=0)
        is_placed = is_of_a_known_host or (not failure.host and is_whole_job)
        failure.is_certain = bool(by_pid & by_bus) or bool(
            by_pid and (is_placed or not failure.host)
        )
        failure.is_certain &= len(ranks) == 1
        if not failure.is_certain and not is_placed:
            failure.suspects = frozenset(ranks)
            return set()
        return ranks

    def _of_local_rank(self, failure: LoggedFailure, local_rank: int) -> set[int]:
        """Takes a local rank for the global one, unless the logs show several hosts."""
        seen = self._log.ranks_by_file.get(failure.line.file, set())
        if failure.task is not None and (own := self._by_task.get(failure.task)):
            seen = own
        elif failure.host:
            seen = self._by_host.get(short_host(failure.host), set())
        elif len(self._by_host) > 1 and len(seen) == len(self._with_host):
            return set()
        if seen and min(seen) <= local_rank:  # so its host's first rank is 0
            return {local_rank}
        is_alone = len(self._by_host) <= 1 and not failure.host and not failure.task
        others = {
            each.line.file for each in self._log.failures[:1000] if each.local_rank is not None
        }
        if is_alone and len(others) <= 1 and min(seen, default=0) <= 1:
            self._log.note("The launcher's local ranks are taken to be the job's, as on one host.")
            return {local_rank}
        return set()

    def _are_tasks_ranks(self) -> bool:
        """A task is one rank, or a launcher that starts several."""
        log = self._log
        if log.has_launcher or any(ranks != {task} for task, ranks in self._by_task.items()):
            return False
        tasks = [each for each in log.failures if each.task is not None]
        numbers = {each.task for each in tasks}
        hosts = {each.host: each.task for each in tasks if each.host}
        shares_a_host = any(each.host and hosts[each.host] != each.task for each in tasks)
        is_mpi = any(each.source == "exit" and "srun:" not in each.line.text for each in tasks)
        seen = log.ranks()
        silent = set(range(max(seen | {0}) + 2)) - seen
        fills_the_gaps = bool(seen) and (seen <= numbers or silent - numbers <= {max(silent)})
        return bool(self._by_task) or shares_a_host or is_mpi or fills_the_gaps


def _names(path: str, host: str) -> bool:
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(short_host(host))}(?![A-Za-z0-9])", path))
