import contextlib
import random
from dataclasses import replace

import numpy as np
import pytest

from rankwatch.client.agent.export.summaries import StreamSummaries
from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.summary import Joined
from rankwatch.server.analysis import JobState, Limits
from rankwatch.server.analysis.matching.summary_matcher import Arrived
from rankwatch.server.ingest.validate import check_together, unpack
from rankwatch.server.rollups.aggregator import Aggregator
from tests.support.batches import Host, event
from tests.support.history import collective


def summarized_batch():
    """Ranks 0 and 1 of four: ten collectives of their own, and ten of all."""
    host, rows = Host(ranks=(0, 1), world_size=4), []
    for seq in range(1, 11):
        rows += collective(seq, [seq * 100_000, seq * 100_000 + 9000], 500, group=5)
        rows += [event(rank, seq, seq * 100_000 + 50_000) for rank in (0, 1)]
    batch = host.batch(rows, metadata=[*host.introductions(), Group(5, "tp", "0-1")])
    return StreamSummaries(is_wanted=True).add_to(batch)


def checked(batch, **options):
    return check_together([unpack(encode_batch(batch))], **options)


def test_the_agent_settles_the_groups_within_its_host():
    summary = checked(summarized_batch(), uses_summaries=True)[1].summary
    assert (summary.events, len(summary.timings), len(summary.suspects)) == (40, 20, 0)
    own = summary.series[summary.calls["group"][summary.series["call"]] == 5]
    assert own[["rank", "blocked_us", "transfer_us"]].tolist() == [(0, 95e3, 5e3), (1, 5e3, 5e3)]


def test_a_block_is_stored_alike_with_and_without_its_summary():
    batch = summarized_batch()
    (valid,), joined = checked(batch, uses_summaries=True)
    (plain,), events = checked(replace(batch, blocks=batch.blocks[:1]), uses_summaries=True)
    assert (type(joined), type(events)) == (Joined, Events)
    assert valid.blocks == plain.blocks


def test_a_summary_of_another_block_is_refused():
    batch = summarized_batch()
    (number, block), summary = batch.blocks
    damaged = block[:-1]
    with pytest.raises(FormatError, match="not that of its block"):
        checked(replace(batch, blocks=[(number, damaged), summary]))


def test_a_damaged_summary_is_refused_or_harmless():
    batch, rng, accepted = summarized_batch(), random.Random(3), 0
    block, (number, data) = batch.blocks
    for _ in range(400):
        damaged = bytearray(data)
        at = rng.randrange(2, len(data) - 2100)  # the rest are events, which other tests damage
        damaged[at : at + 2] = rng.choice([b"\xff\xff", b"\xff\x7f", b"\0\0", rng.randbytes(2)])
        with contextlib.suppress(FormatError):
            parts = [block, (number, bytes(damaged))]
            joined = checked(replace(batch, blocks=parts), uses_summaries=True)[1]
            state = JobState(4, Limits(), (), 0)
            state.observe_metadata(batch.metadata)
            state.observe_summaries([Arrived([joined.shift_times(np.array([10**15]))], 1)], 0)
            Aggregator(4).add_summary(*state.settle_summaries(1).finished, state.groups)
            state.judge(10**15)
            accepted += 1
    assert 50 < accepted < 350
