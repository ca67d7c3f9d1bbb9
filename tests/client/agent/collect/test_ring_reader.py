"""The agent's reading of a ring whose writer was killed, or whose bytes were damaged."""

import inspect
import itertools
import os
import random
import signal
import sys
import time
from dataclasses import asdict

import pytest

from rankwatch.client.agent.collect.host import HostStream
from rankwatch.client.agent.collect.rank import JoinedRank
from rankwatch.client.agent.collect.ring_reader import RingReader, to_tables
from rankwatch.client.agent.export.spool import Spool
from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.client.recorder.operation import Call
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.ring_writer import RingWriter, SlotTable
from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.blocks import MAX_EVENTS, FormatError, decode_block
from rankwatch.protocol.metadata import Group, Loss, Stack
from rankwatch.protocol.ring import HEADER_BYTES, RECORD, Layout, Word
from rankwatch.protocol.vocabulary import Flag, Op, State
from rankwatch.server.ingest.validate import validate_batch

SMALL = Layout(log_slots=16, open_slots=4, lane_slots=4, leak_slots=2)
CALL = Call(8, 32, op=Op.ALL_REDUCE)


class NoProbes:
    def submit(self, call, then):
        pass


class Host:
    """One rank's ring, and the agent's parts that read it."""

    def __init__(self, folder, layout=SMALL):
        code_map = CodeMap.of_this_process(os.__file__)
        join = {"rank": 0, "world_size": 2, "pid": os.getpid(), "launch": ""}
        join |= {"joined_us": time.monotonic_ns() // 1000, "code_map": asdict(code_map)}
        self.recorder = Recorder(0, RingWriter(str(folder), layout, join), code_map)
        self.memory = self.recorder.writer.memory
        self.group = self.recorder.add_group(Group(1, "0", "0-1"), [0, 1])
        [self.path] = folder.glob("*.ring")

    def communicate(self, count, call=CALL):
        for _ in range(count):
            self.recorder.finish(self.recorder.begin(self.group, call, 0), State.COMPLETED)

    def start_agent(self):
        rank = JoinedRank(str(self.path), NoProbes())
        spool = Spool(str(self.path.parent), 1 << 30)
        self.stream = HostStream("job", rank, NoProbes(), spool, [Word.SERVER_OFFSETS])

    def report(self):
        """The state, and the numbers of the events, of a batch that the server accepts."""
        self.stream.collect(10**9)
        pending = self.stream.queue.by_destination[Word.SERVER_OFFSETS]
        batch, blocks = self.stream.next_batch(pending, 1 << 20)
        validate_batch(encode_batch(batch))
        self.stream.queue.acknowledge(pending, blocks, batch.metadata)
        return batch.state, [seq for _, data in batch.blocks for seq in decode_block(data)["seq"]]

    def close(self):
        self.stream.close()


@pytest.fixture(autouse=True)
def spool_inside(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKWATCH_SPOOL_DIR", str(tmp_path))


def killed_at_line(number, files, action):
    """Run `action` in a child that gets SIGKILL before that line of those files. True if it did."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.endswith(files) else None

    if (pid := os.fork()) == 0:
        try:
            sys.settrace(trace)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def test_a_rank_killed_at_any_line_of_a_write_shows_its_operation_once_or_not_at_all(tmp_path):
    outcomes = []
    for line in itertools.count():
        host = Host(tmp_path / str(line))
        host.communicate(2)
        killed = killed_at_line(line, inspect.getfile(Recorder), lambda: host.communicate(1))  # noqa: B023
        host.start_agent()
        state, finished = host.report()
        seen = [*finished, *state.open["seq"]]
        assert seen == list(range(1, state.lanes["entered"][0] + 1))
        assert state.heartbeats[["incomplete", "lost_ring"]].tolist() == [(0, 0)]
        host.start_agent()  # nor does a successor take a finished one for open
        again, repeated = host.report()
        assert (again.open["seq"].tolist(), repeated) == (state.open["seq"].tolist(), [])
        outcomes.append((len(seen), len(finished)))
        host.close()
        if not killed:
            break
    assert [key for key, _ in itertools.groupby(outcomes)] == [(2, 2), (3, 2), (3, 3)]


def test_an_agent_killed_at_any_line_leaves_each_event_in_one_block(tmp_path):
    def deliver(host):
        host.start_agent()
        host.stream.collect(10**9)
        pending = host.stream.queue.by_destination[Word.SERVER_OFFSETS]
        while not pending.is_empty:
            batch, blocks = host.stream.next_batch(pending, 1 << 20)
            for number, data in batch.blocks:  # as the server, which keeps each number once
                (host.path.parents[1] / f"stored-{number}").write_bytes(data)
            host.stream.queue.acknowledge(pending, blocks, batch.metadata)
        return batch.state.heartbeats

    for line in itertools.count(step=2):
        (folder := tmp_path / str(line)).mkdir()
        host = Host(folder / "rings")
        host.communicate(3)
        killed = killed_at_line(line, ("offsets.py", "spool.py"), lambda: deliver(host))  # noqa: B023
        host.communicate(2)
        heartbeats = deliver(host)
        stored = [decode_block(path.read_bytes())["seq"] for path in folder.glob("stored-*")]
        assert sorted(itertools.chain(*stored)) == [1, 2, 3, 4, 5]
        assert heartbeats[["lost_ring", "lost_spool"]].tolist() == [(0, 0)]
        host.close()
        assert list((folder / "rings").iterdir()) == []
        if not killed:
            break
    assert line > 40


def test_an_operation_that_is_logged_during_a_read_is_not_open_at_the_next(tmp_path, monkeypatch):
    host = Host(tmp_path / "rings")
    reader = RingReader(str(host.path))
    drain_log = reader._drain_log

    def drain_after_a_write_that_stops_short_of_freeing_its_slot():
        operation = host.recorder.begin(host.group, CALL, 0)
        slot = slice(operation.offset, operation.offset + RECORD.size)
        record = host.memory[slot]
        host.recorder.finish(operation, State.COMPLETED)
        host.memory[slot] = record
        return drain_log()

    with monkeypatch.context() as patch:
        patch.setattr(
            reader, "_drain_log", drain_after_a_write_that_stops_short_of_freeing_its_slot
        )
        assert to_tables([reader.read_rows(0)])[2]["seq"].tolist() == [1]
    host.recorder.begin(host.group, CALL, 0)
    assert [to_tables([reader.read_rows(0)])[1]["seq"].tolist() for _ in range(2)] == [[2], [2]]


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (2, 1, 3, 0)])
def test_an_open_record_is_never_seen_in_part_in_whatever_order_a_copy_stores(tmp_path, order):
    host = Host(tmp_path / "rings")
    reader = RingReader(str(host.path))
    seen = set()

    class StoresInPieces:
        def __setitem__(self, where, data):
            for piece in order:
                start, part = where.start + 32 * piece, data[32 * piece : 32 * piece + 32]
                host.memory[start : start + len(part)] = part
                seen.add(
                    tuple(to_tables([reader.read_rows(0)])[1][["seq", "group", "count"]].tolist())
                )

    host.recorder._memory = StoresInPieces()
    host.recorder.begin(host.group, CALL, 0)
    assert seen == {()}
    assert to_tables([reader.read_rows(0)])[1][["seq", "group", "count"]].tolist() == [(1, 1, 8)]


def test_a_ring_is_read_whole_while_its_rank_writes_at_full_speed(tmp_path):
    host = Host(tmp_path / "rings", Layout(log_slots=1024))
    if (pid := os.fork()) == 0:
        try:
            host.communicate(60_000)
        finally:
            os._exit(0)
    reader = RingReader(str(host.path))
    numbers = []
    is_writing = True
    while is_writing:
        is_writing = not os.waitpid(pid, os.WNOHANG)[0]
        _, open_events, finished, _ = to_tables([reader.read_rows(0)])
        numbers += finished["seq"].tolist()
        assert all(seq > numbers[-1] for seq in open_events["seq"] if numbers and not reader.lost)
    assert numbers == sorted(set(numbers))
    assert len(numbers) + reader.lost == 60_000


def test_an_operation_that_was_logged_and_never_freed_stays_finished(tmp_path):
    host = Host(tmp_path / "rings")
    reader = RingReader(str(host.path))
    operation = host.recorder.begin(host.group, CALL, 0)
    slot = slice(operation.offset, operation.offset + RECORD.size)
    record = host.memory[slot]
    host.recorder.finish(operation, State.COMPLETED)
    host.memory[slot] = record
    host.recorder.writer.slots.free[SlotTable.OPEN].remove(operation.offset)
    for count in (0, 1, 0, 0, 5, 0):
        host.communicate(count)
        assert len(to_tables([reader.read_rows(0)])[1]) == 0


def test_ranks_that_are_converted_together_keep_their_own_rows(tmp_path):
    hosts = [Host(tmp_path / str(rank)) for rank in range(3)]
    for host, count in zip(hosts, (2, 0, 3), strict=True):
        host.communicate(count)
    hosts[0].recorder.begin(hosts[0].group, CALL, 0, Flag.DEVICE)
    rows = [RingReader(str(host.path)).read_rows(rank) for rank, host in enumerate(hosts)]
    lanes, open_events, finished, _ = to_tables(rows)
    assert lanes[["rank", "entered", "started"]].tolist() == [(0, 3, 2), (1, 0, 0), (2, 3, 3)]
    assert open_events[["rank", "seq"]].tolist() == [(0, 3)]
    assert finished[["rank", "seq"]].tolist() == [(0, 1), (0, 2), (2, 1), (2, 2), (2, 3)]


def test_a_half_written_row_is_counted_and_its_neighbours_are_kept(tmp_path):
    host = Host(tmp_path / "rings")
    host.communicate(3)
    middle = SMALL.log_offset + RECORD.size + RECORD.size // 2
    host.memory[middle : middle + RECORD.size // 2] = bytes(RECORD.size // 2)
    host.start_agent()
    state, finished = host.report()
    assert (finished, state.heartbeats["lost_ring"][0]) == ([1, 3], 1)


def test_a_call_that_the_server_would_refuse_costs_only_its_own_event(tmp_path):
    host = Host(tmp_path / "rings")
    host.communicate(2)
    host.communicate(1, CALL._replace(peer=99))
    host.communicate(2)
    host.start_agent()
    for expected in ([1, 2, 4, 5], []):
        state, finished = host.report()
        assert (finished, state.heartbeats["lost_ring"][0]) == (expected, 1)


def test_each_loss_in_a_ring_is_told_with_its_cause(tmp_path):
    host = Host(tmp_path)
    host.start_agent()
    host.communicate(40)
    _, seqs = host.report()
    host.communicate(1, Call(-8, 32, op=Op.ALL_REDUCE))
    host.recorder.writer.append_note("ending", {"rank": "none"})
    for _ in range(SMALL.open_slots + 2):
        host.recorder.begin(host.group, CALL, 0)
    for _ in range(2):
        host.stream.collect(10**9)
    pending = host.stream.queue.by_destination[Word.SERVER_OFFSETS]
    host.stream.queue.resend_metadata(pending)
    losses = {each.cause: each.count for each in pending.next_metadata() if isinstance(each, Loss)}
    assert losses == {
        "ring_full": 40 - len(seqs),
        "invalid_events": 1,
        "damaged_notes": 1,
        "open_table_full": 2,
    }
    host.close()


def test_months_of_stacks_do_not_fill_the_notes(tmp_path):
    host = Host(tmp_path / "rings")
    host.start_agent()
    for taken_us in range(1, 201):
        host.recorder.writer.write_metadata(stack := Stack(0, taken_us, "inside", ["x" * 1000]))
    assert sum(path.stat().st_size for path in host.path.parent.glob("*.[ns]*")) < 5000
    host.stream.collect(10**9)
    assert stack in host.stream.queue.by_destination[Word.SERVER_OFFSETS].metadata.values()
    host.close()
    assert list(host.path.parent.iterdir()) == []


def test_a_wild_head_is_not_followed(tmp_path):
    host = Host(tmp_path / "rings")
    host.start_agent()
    host.report()
    host.communicate(2)
    host.recorder.writer.words[Word.HEAD] = 1 << 40
    assert host.report()[1] == []
    host.communicate(1)
    state, finished = host.report()
    assert (finished, state.heartbeats["lost_ring"][0]) == ([1, 2, 3], 0)


def test_more_events_than_fit_in_a_block_are_all_kept(tmp_path):
    host = Host(tmp_path / "rings", Layout(log_slots=2 * MAX_EVENTS))
    host.communicate(MAX_EVENTS + 5)
    host.start_agent()
    host.stream.collect(10**9)
    host.start_agent()
    assert host.report()[1] == list(range(1, MAX_EVENTS + 6))


def damage(data, chance):
    """Overwrite a few places, most often in the header."""
    for _ in range(chance.choice([1, 3, 30])):
        end = chance.choice([min(HEADER_BYTES, len(data)), len(data)])
        size = chance.choice([1, 8])
        offset = chance.randrange(0, end - size + 1, size)
        filler = chance.choice([chance.randbytes(size), b"\xff" * size, bytes(size), b"1" * size])
        data[offset : offset + size] = filler


def test_a_damaged_ring_gives_a_clean_error_or_a_batch_that_the_server_accepts(tmp_path):
    refused = 0
    rounds = int(os.environ.get("FUZZ_ROUNDS", 300))
    for seed in range(rounds):
        chance = random.Random(seed)
        host = Host(tmp_path / str(seed))
        host.communicate(chance.randrange(40))
        host.recorder.begin(host.group, CALL._replace(op=Op.SEND, peer=1), 0)
        host.recorder.errors.report_handling(ValueError("in flight"))
        if chance.random() < 0.3:
            notes = host.path.with_suffix(".notes")
            damage(text := bytearray(notes.read_bytes()), chance)
            notes.write_bytes(text)
        else:
            damage(host.memory, chance)
        try:
            host.start_agent()
        except FormatError:
            refused += 1
            continue
        for _ in range(2):
            host.report()
            damage(host.memory, chance)
        host.report()
        host.close()
    assert 0 < refused < rounds / 2
