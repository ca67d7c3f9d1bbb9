"""The quick ways through many events give what the plain ways give."""

import statistics
from collections import Counter, defaultdict

import numpy as np
import pytest

from rankwatch.matching.arrays import medians_by
from rankwatch.matching.buffer import Chunk, match_keys
from rankwatch.matching.groups import Groups
from rankwatch.matching.matcher import Matcher
from rankwatch.protocol import tables
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.names import format_ranks
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis import JobState, Limits
from rankwatch.server.analysis.matching import differences
from rankwatch.server.analysis.state.job_state import MAX_MEMBERS

MEMBERS = {5: range(40), 6: range(3, 40, 7), 7: [0, 1, 9, 30], 8: [39]}
METADATA = [Group(id_, str(id_), format_ranks(ranks)) for id_, ranks in MEMBERS.items()]


def calls_of(rows):
    calls = np.zeros(len(rows), tables.EVENT)
    calls["op"] = Op.ALL_REDUCE
    for name, column in zip(("group", "seq", "rank"), np.reshape(rows, (-1, 3)).T, strict=True):
        calls[name] = column
    return calls


def rows_of(calls):
    return sorted(zip(*(calls[name].tolist() for name in ("group", "seq", "rank")), strict=True))


def test_a_slot_is_found_in_even_and_uneven_groups():
    groups = Groups(METADATA, 40)
    group, rank = np.random.default_rng(0).integers(-1, (4, 40), (2000, 2)).T
    slots = list(zip(groups.slot_group.tolist(), groups.slot_rank.tolist(), strict=True))
    pairs = zip(group.tolist(), rank.tolist(), strict=True)
    expected = [slots.index(pair) if pair in slots else -1 for pair in pairs]
    assert groups.slot_of(group, rank).tolist() == expected


@pytest.mark.parametrize("bound", [1000, 2**60])
def test_medians_of_narrow_and_wide_values(bound):
    keys, values = np.random.default_rng(0).integers((0, -bound), (50, bound), (400, 2)).T
    by_key = defaultdict(list)
    for key, value in zip(keys.tolist(), values.tolist(), strict=True):
        by_key[key].append(value)
    found = dict(zip(*(each.tolist() for each in medians_by(keys, values)), strict=True))
    assert found == {key: statistics.median_low(own) for key, own in by_key.items()}


@pytest.mark.parametrize("seq_stride", [1, 10**9])
def test_a_collective_comes_out_once_when_its_last_call_goes_in(seq_stride):
    random = np.random.default_rng(0)
    rows = [(g, n * seq_stride, r) for n in range(1, 30) for g in MEMBERS for r in MEMBERS[g]]
    order = np.argsort(np.arange(len(rows)) + random.normal(0, 200, len(rows)))
    known = METADATA[1:]
    waiting, held = Matcher(), []
    for turn, part in enumerate(np.array_split(np.array(rows)[order], 25)):
        if turn == 6:
            known = METADATA
        held += map(tuple, part.tolist())
        counts = Counter(row[:2] for row in held if row[0] in {entry.id for entry in known})
        whole = {row for row in held if counts[row[:2]] == len(MEMBERS[row[0]])}
        held = [row for row in held if row not in whole]
        found = waiting.add(Chunk(Events.of(calls_of(part))), Groups(known, 40))
        assert waiting.trim(10**6) is None
        calls, match = found.calls()
        assert rows_of(calls) == sorted(whole)
        assert np.array_equal(found["seq"][match], calls["seq"])
    assert held == []


def test_only_the_latest_calls_wait_for_a_member_that_never_reports(monkeypatch):
    monkeypatch.setattr(differences, "_MAX_PENDING_CALLS", 10)
    groups = Groups(METADATA, 40)
    waiting = differences.Differences(40)
    for first in range(1, 100, 3):
        waiting.add(Events.of(calls_of([(7, seq, 0) for seq in range(first, first + 3)])), groups)
    others = calls_of([(7, seq, 1) for seq in range(1, 100)])
    assert rows_of(waiting.suspects(others)[0]) == []
    others["count"] = 1
    assert rows_of(waiting.suspects(others)[0]) == [(7, seq, 0) for seq in range(91, 100)]


@pytest.mark.slow
def test_groups_past_a_jobs_limit_stay_unknown():
    size = MAX_MEMBERS // 32
    job_state = JobState(size, Limits(), [], 0)
    job_state.observe_metadata(Group(id_, "g", f"0-{size - 1}") for id_ in range(1, 100))
    assert job_state.snapshot().groups.ids.tolist() == list(range(1, 33))


def test_a_collectives_key_is_the_one_in_stored_rollups():
    assert match_keys(calls_of([(7, 3, 9)])).tolist() == [-2864482620730286772]
