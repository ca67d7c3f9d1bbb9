"""Joins the Flight Recorder dumps of one job: who wrote each, its groups, and how far it got."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rankwatch.protocol.facts import Process
from rankwatch.protocol.names import storable
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import NO_PEER, Op, State
from rankwatch.server.analysis.remains import Testimony
from rankwatch.server.analysis.wording import ranks_phrase
from rankwatch.server.importers.account import Account, Calls
from rankwatch.server.importers.errors import UnusableError
from rankwatch.server.importers.flight_recorder import Dump, DumpReader, Part
from rankwatch.server.importers.numbering import choose_rule, pattern_of
from rankwatch.server.importers.sources import FileReport, Source

_DEFAULT_GROUP = "0"
_RUN_AHEAD = 16  # collectives that a root can finish before its peers enter them
_BLOCKING_FAILURES = 2  # the call that failed, and one more from an error handler
_QUEUED_FAILURES = 256  # DDP's buckets are all queued before the first of them fails


class Dumps:
    def __init__(self) -> None:
        self._reader = DumpReader()
        self._dumps: list[Dump] = []

    def read(self, source: Source) -> None:
        self._dumps.append(self._reader.read(source))

    def accounts(self, skipped: Sequence[FileReport], world_size: int) -> list[Account]:
        """One for each backend, since a process has one recorder for NCCL and one for Gloo."""
        backends = {dump.backend for dump in self._dumps} - {""} or {"nccl"}
        accounts = []
        for backend in sorted(backends, reverse=True):
            wanted = (backend, "") if backend == max(backends) else (backend,)
            if dumps := [dump for dump in self._dumps if dump.backend in wanted]:
                by_rank, unreadable = _by_rank(dumps, skipped)
                job = _Job(backend, by_rank, unreadable, self._reader.calls, world_size)
                accounts.append(job.account)
        return accounts


def _by_rank(
    dumps: list[Dump], skipped: Sequence[FileReport]
) -> tuple[dict[int, Dump], dict[int, FileReport]]:
    sets = {id(each): frozenset(each) for each in {id(m): m for m in _lists(dumps)}.values()}

    def fits(dump: Dump, rank: int) -> bool:
        return all(
            rank in sets[id(members)]
            # Gloo keeps one nameless list, of the ranks within whichever group was made last.
            for name, members in dump.members.items()
            if name
        )

    for dump in dumps:
        lists = sorted((sets[id(each)] for name, each in dump.members.items() if name), key=len)
        if dump.rank is None and lists and len(only := lists[0].intersection(*lists[1:])) == 1:
            (dump.rank,) = only
    unreadable: dict[int, FileReport] = {}
    alike: dict[str, list[Dump]] = {}
    for dump in dumps:
        alike.setdefault(pattern_of(dump.report.path), []).append(dump)
    # Host names can make every file's name unlike the others'.
    sets_of_names = list(alike.values()) if 2 * len(alike) <= len(dumps) else [dumps]
    for named in sets_of_names:
        try:
            rule = choose_rule(
                [dump.report.path for dump in named],
                lambda index, rank, named=named: (  # type: ignore[misc]
                    named[index].rank in (None, rank) and fits(named[index], rank)
                ),
            )
        except UnusableError:
            if any(dump.rank is None for dump in named):
                raise
            continue
        for dump in named:
            dump.rank = rule(dump.report.path)
        patterns = {pattern_of(dump.report.path) for dump in named}
        for report in skipped:
            if pattern_of(report.path) in patterns and (rank := rule(report.path)) is not None:
                unreadable[rank] = report
    by_rank: dict[int, Dump] = {}
    for dump in dumps:
        assert dump.rank is not None
        by_rank[dump.rank] = _later(by_rank[dump.rank], dump) if dump.rank in by_rank else dump
    return by_rank, {rank: each for rank, each in unreadable.items() if rank not in by_rank}


def _lists(dumps: list[Dump]) -> list[tuple[int, ...]]:
    return [members for dump in dumps for members in dump.members.values()]


def _later(one: Dump, other: Dump) -> Dump:
    """Of two dumps of one process: the later one has the earlier one's last entry."""
    older, newer = sorted((one, other), key=lambda dump: (dump.last_us, -_count_open(dump)))
    overlap = older.status == newer.status
    if older.parts:
        last_us = max(rows["enqueued_us"].max(initial=0) for rows in _tables(older))
        overlap = any(last_us in rows["enqueued_us"] for rows in _tables(newer))
    if not overlap:
        raise UnusableError(
            f"{one.report.path} and {other.report.path} are both dumps of rank {one.rank}, from "
            "different jobs or times; name the files of one"
        )
    older.report.format = None
    older.report.complain("another dump of the same rank is as new or newer")
    return newer


def _tables(dump: Dump) -> list[Table]:
    return [rows for part in dump.parts.values() for rows in (part.collectives, part.messages)]


def _count_open(dump: Dump) -> int:
    return sum(int((p.collectives["state"] != State.COMPLETED).sum()) for p in dump.parts.values())


class _Job:
    def __init__(
        self,
        backend: str,
        dumps: dict[int, Dump],
        unreadable: dict[int, FileReport],
        calls: Calls,
        world_size: int,
    ) -> None:
        self._dumps, self._backend, self._calls = dumps, backend, calls
        name = {"nccl": "NCCL", "gloo": "Gloo"}[backend]
        account = self.account = Account(f"the {name} dumps", calls)
        account.is_stuck = True
        account.testimony = dict.fromkeys(dumps, Testimony.WHOLE)
        for rank, dump in dumps.items():
            version = storable(dump.library_version, 100)
            versions = {backend: version} if version else {}
            account.processes[rank] = Process(rank, "", 0, 0, "file", versions=versions)
        self._users: dict[str, list[int]] = {}
        for rank, dump in sorted(dumps.items()):
            for group in dump.parts:
                self._users.setdefault(group, []).append(rank)
        self._count_ranks(unreadable, world_size)
        self._missing = sorted(set(range(account.world_size)) - dumps.keys())
        self._ids: dict[tuple[str, int], int] = {}
        self._guesses: dict[str, tuple[int, ...]] = {}
        self._peers: dict[tuple[int, int], int] = {}
        if backend == "gloo":
            account.has_arrivals_only = True
            self._find_failures(has_died=not set(self._missing) <= unreadable.keys())
        for rank, dump in dumps.items():
            for group, part in dump.parts.items():
                self._add_part(rank, group, part)
        self._add_quiet_lanes()
        self._add_notes(unreadable)

    def _count_ranks(self, unreadable: dict[int, FileReport], hinted: int) -> None:
        account, dumps = self.account, self._dumps
        lists = {id(members): members for members in _lists(list(dumps.values()))}.values()
        listed = max((max(members) + 1 for members in lists), default=0)
        account.knows_world_size = listed > max(dumps) or hinted > max(dumps)
        account.world_size = max(listed, max(dumps) + 1, 0 if listed > max(dumps) else hinted)
        if not account.knows_world_size:
            while account.world_size in unreadable:
                account.world_size += 1
            if len(dumps) == account.world_size and any(map(self._waits_alone, self._users)):
                account.world_size += 1

    def _waits_alone(self, group: str) -> bool:
        """Nobody waits in a group of one, so this proves a member that has no dump."""
        rank, *others = self._users[group]
        states = self._dumps[rank].parts[group].collectives["state"]
        return not others and len(states) > 1 and states[-1] != State.COMPLETED

    def _members(self, rank: int, group: str) -> tuple[int, ...]:
        if (members := self._dumps[rank].members.get(group)) and rank in members:
            return members
        if group not in self._guesses:
            users = self._users.get(group, [rank])
            if group == _DEFAULT_GROUP:
                users = list(range(self.account.world_size))
            elif len(users) == len(self._missing) == 1:
                users = users + self._missing
            self._guesses[group] = tuple(sorted(users))
        return self._guesses[group]

    def _group_id(self, rank: int, group: str) -> int:
        dump, members = self._dumps[rank], self._members(rank, group)
        if (key := (group, id(members))) not in self._ids:
            part = dump.parts.get(group)
            description = part.description if part else dump.descriptions.get(group, "")
            self._ids[key] = self.account.add_group(group, members, self._backend, description)
            if members is self._guesses.get(group) and self._may_be_larger(group, part):
                self.account.guessed_groups.add(self._ids[key])
        return self._ids[key]

    def _may_be_larger(self, group: str, part: Part | None) -> bool:
        if group == _DEFAULT_GROUP:
            return not self.account.knows_world_size
        is_new = part is None or part.entered <= 1
        return is_new or bool(self._missing) or not all(d.is_whole for d in self._dumps.values())

    def _find_failures(self, *, has_died: bool) -> None:
        """Gloo marks failures as it does successes, but what a member never entered has failed."""
        dumps = self._dumps
        for group, users in self._users.items():
            members = [rank for rank in self._members(users[0], group) if rank in dumps]
            if any(group not in dumps[rank].parts and not dumps[rank].is_whole for rank in members):
                continue
            floor = min(p.entered if (p := dumps[r].parts.get(group)) else 0 for r in members)
            for rank in users:
                rows = dumps[rank].parts[group].collectives
                failed = (rows["seq"] > floor) & (rows["state"] == State.COMPLETED)
                # Frames of the user's code mean calls one after another, each of which returned.
                is_queued = not self._calls.table["site"][rows["call"][failed]].any()
                is_queued |= len(set(rows["call"][failed].tolist())) == failed.sum()
                limit = _QUEUED_FAILURES if is_queued and floor else _BLOCKING_FAILURES
                goes_on = rows["state"][-1] != State.COMPLETED if len(rows) else False
                if failed.sum() <= limit and not (goes_on and failed.sum() > 1):
                    rows["state"][failed] = State.FAILED
        if has_died and not any(map(_count_open, dumps.values())):
            self._doubt_last_calls()

    def _doubt_last_calls(self) -> None:
        """A rank's death ends its peers' calls at once. A last barrier is an orderly end."""
        for rank, dump in self._dumps.items():
            parts = [(g, p.collectives) for g, p in dump.parts.items() if len(p.collectives)]
            if parts:
                group, rows = max(parts, key=lambda part: int(part[1]["enqueued_us"][-1]))
                is_barrier = self._calls.table["op"][rows["call"][-1]] == Op.BARRIER
                if not is_barrier and not self._dumps.keys() >= set(self._members(rank, group)):
                    rows["state"][-1] = State.UNKNOWN

    def _add_part(self, rank: int, group: str, part: Part) -> None:
        account, id_ = self.account, self._group_id(rank, group)
        rows = part.collectives
        done = rows["state"] == State.COMPLETED
        if self._backend != "gloo" and done.any():  # one stream runs them in order
            done = rows["seq"] <= rows["seq"][done].max()
            rows["state"][done] = State.COMPLETED
        is_aligned = all(self._dumps[r].parts[group].is_aligned for r in self._users[group][:8])
        account.add_ended(rank, id_, rows if done.all() else rows[done], is_aligned=is_aligned)
        if is_aligned:
            account.add_open(rank, id_, rows[~done])
            finished = int(rows["seq"][~done].min(initial=part.entered + 1)) - 1
            account.set_lane(rank, id_, part.entered, max(finished, 0))
        elif not done.all():
            account.add_ended(rank, id_, rows[~done], is_aligned=False)
            account.testimony[rank] = Testimony.WAITING
        if len(messages := part.messages):
            self._make_peers_global(messages, id_, self._members(rank, group))
            done = messages["state"] == State.COMPLETED
            account.add_ended(rank, id_, messages[done], is_aligned=False)
            account.add_open(rank, id_, messages[~done])

    def _make_peers_global(self, messages: Table, group: int, members: tuple[int, ...]) -> None:
        indices, inverse = np.unique(messages["call"], return_inverse=True)
        is_known = group not in self.account.guessed_groups
        for index in indices.tolist():
            if (group, index) not in self._peers:
                local = self._calls.peer_of(index)
                peer = members[local] if is_known and 0 <= local < len(members) else NO_PEER
                self._peers[group, index] = self._calls.with_peer(index, peer)
        messages["call"] = np.array([self._peers[group, i] for i in indices.tolist()])[inverse]

    def _add_quiet_lanes(self) -> None:
        """How far ranks got in the groups of which their dumps hold no entry."""
        dumps = self._dumps
        busy = {group for dump in dumps.values() for group, p in dump.parts.items() if p.entered}
        has_messages = {
            group for dump in dumps.values() for group, p in dump.parts.items() if len(p.messages)
        }
        reach: dict[str, int] = {}
        for group in busy:
            reach[group] = max(dumps[rank].parts[group].entered for rank in self._users[group])
        for rank, dump in dumps.items():
            if self._backend == "gloo":  # its counters include sends and receives
                if dump.is_whole and _DEFAULT_GROUP in busy - dump.parts.keys():
                    self.account.set_lane(rank, self._group_id(rank, _DEFAULT_GROUP), 0, 0)
                continue
            for group, (entered, finished) in self._status_by_name(dump).items():
                if group in dump.parts or group in has_messages or rank not in dump.members[group]:
                    continue
                if entered > reach.get(group, entered) + _RUN_AHEAD:
                    continue  # it counts sends and receives, which have all finished
                if finished < entered and not dump.parts and not busy:
                    self.account.testimony[rank] = Testimony.WAITING  # the recorder was off
                self.account.set_lane(rank, self._group_id(rank, group), entered, entered)

    def _status_by_name(self, dump: Dump) -> dict[str, tuple[int, int]]:
        """`pg_status` is keyed by the process's own count of its groups, in order of creation."""
        names = [name for name in dump.members if name]
        if all(name.isdecimal() for name in names) and len(names) == len(dump.status):
            names.sort(key=lambda name: (len(name), name))
            pg_ids = dict(zip(names, sorted(dump.status), strict=True))
            if all(pg_ids.get(group) == part.pg_id for group, part in dump.parts.items()):
                return {name: dump.status[pg_id] for name, pg_id in pg_ids.items()}
        taken = {part.pg_id for part in dump.parts.values()}
        borrowed = {}
        for name in self._users.keys() & names:
            peers = self._users[name][:8]
            ((pg_id, _),) = Counter(self._dumps[r].parts[name].pg_id for r in peers).most_common(1)
            if pg_id in dump.status and pg_id not in taken:
                borrowed[name] = dump.status[pg_id]
        return borrowed

    def _add_notes(self, unreadable: dict[int, FileReport]) -> None:
        account, dumps = self.account, self._dumps.values()
        notes = account.notes
        if absent := [rank for rank in self._missing if rank not in unreadable]:
            notes.append(f"There is no dump of {ranks_phrase(absent)}.")
        if broken := [rank for rank in self._missing if rank in unreadable]:
            path = unreadable[broken[0]].path
            notes.append(f"No dump of {ranks_phrase(broken)} could be read ({path}).")
        if not account.knows_world_size:
            notes.append(f"The dumps do not give the job's size; {account.world_size} is assumed.")
        if not any(dump.parts for dump in dumps):
            notes.append("No dump has an entry; if the recorder was off, set TORCH_FR_BUFFER_SIZE.")
        elif any(map(_count_open, dumps)):
            notes.append("A dump shows one moment: its waits are taken to have lasted.")
        account.shows_health = not self._missing and all(d.parts or d.status for d in dumps)
        if self._backend == "gloo":
            notes.append(
                "Gloo's dumps have no sends, receives, roots, reductions or end times, and mark a "
                "failed collective like a completed one."
            )
        else:
            notes.append("NCCL's dumps have no roots or reductions, and no exact arrival times.")
