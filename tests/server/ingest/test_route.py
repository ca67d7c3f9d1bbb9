"""Bad batches get one clear line, store nothing, and leave their job as it was."""

import json
import socket
import struct
import zlib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.protocol.batch import MAX_BATCH_BYTES, Clock, encode_batch, split_batch
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.protocol.metadata import Connection, Ending, Error, Group, Process, Site, Stack
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.monitor.report_period import report_period_s
from tests.support.batches import Host, event, heartbeat, lane, open_event, post


def with_heading(batch, heading):
    """The batch's bytes, with a heading that the encoder would not write."""
    data = encode_batch(batch)
    (size,) = struct.unpack_from("<I", data, 8)
    packed = zlib.compress(heading, 1)
    return data[:8] + struct.pack("<I", len(packed)) + data[12:16] + packed + data[16 + size :]


def heading_of(batch):
    return json.loads(split_batch(encode_batch(batch))[0])


def origin(**fields):
    return lambda host: replace(host.batch(), origin=replace(host.origin, **fields))


def having(*blocks, **parts):
    return lambda host: host.batch([event(0, 2)], *blocks, **parts)


def in_a_huge_world(metadata):
    return lambda host: Host(world_size=1_000_000).batch(metadata=metadata)


def extra_block(data, times=1):
    def build(host):
        batch = host.batch([event(0, 2)])
        return replace(batch, blocks=batch.blocks + [(100 + n, data) for n in range(times)])

    return build


BAD = {
    "empty": (400, "not a rankwatch batch", lambda host: b""),
    "json": (400, "not a rankwatch batch", lambda host: b'{"events": [], "job": "a"}'),
    "cut": (400, "cut short", lambda host: encode_batch(host.batch([event(0, 2)]))[:-3]),
    "newer": (400, "upgrade", lambda host: b"RWBATCH\x63" + encode_batch(host.batch())[8:]),
    "no origin": (400, "origin", lambda host: with_heading(host.batch(), b"{}")),
    "not utf-8": (400, "heading", lambda h: with_heading(h.batch(), b'{"origin":{"job":"\xff"}}')),
    "nested": (400, "heading", lambda h: with_heading(h.batch(), b'{"a":' + b"[" * 100_000)),
    "expands": (413, "expands", lambda host: with_heading(host.batch(), b" " * (33 << 20))),
    "no name": (400, "name", origin(job="")),
    "control in name": (400, "control", origin(job="a\nb")),
    "no world": (400, "world_size", origin(world_size=0)),
    "huge world": (400, "world_size", origin(world_size=10**12)),
    "world as text": (400, "world_size", origin(world_size="2")),
    "changed world": (409, "world_size", origin(world_size=3)),
    "no stream": (400, "stream", origin(stream="")),
    "nul": (400, "NUL", origin(host="a\0b")),
    "long host": (413, "host", origin(host="h" * 300)),
    "huge time": (400, "sent_us", having(clock=Clock(1, 2**70, 1))),
    "state from the future": (400, "taken_us", having(clock=Clock(10**15, 5, 5))),
    "event's rank": (400, "rank", having([event(2, 1)])),
    "event's peer": (400, "peer", having([event(0, 1, peer=2)])),
    "event's count": (400, "count", having([event(0, 1, count=-1)])),
    "event's time": (400, "finished_us", having([event(0, 1, finished_us=2**60)])),
    "event's future": (400, "later", having([event(0, 1, 2**51)])),
    "open rank": (400, "rank", having(open=[open_event(-1, 1)])),
    "lane's rank": (400, "rank", having(lanes=[lane(7, 1, 1)])),
    "a leak's rank": (400, "rank", having(leaks=[{"rank": 2}])),
    "two heartbeats": (400, "two heartbeats", having(heartbeats=[heartbeat(0), heartbeat(0)])),
    "metadata's rank": (400, "rank 5", having(metadata=[Process(5, "h", 1, 1)])),
    "members": (400, "members", having(metadata=[Group(1, "g", "all")])),
    "members outside": (400, "rank 2", having(metadata=[Group(1, "g", "0-2")])),
    "many members": (
        413,
        "members",
        in_a_huge_world([Group(n, "g", "0-999999") for n in range(5)]),
    ),
    "many values": (413, "values", lambda h: with_heading(h.batch(), b"[" + b"0," * (1 << 20))),
    "nan": (400, "heading", having(metadata=[Group(1, "g", "0", timeout_s=float("nan"))])),
    "huge id": (400, "id", having(metadata=[Site(2**64, "s")])),
    "surrogate": (400, "not valid", having(metadata=[Site(1, "\ud800")])),
    "inner nul": (400, "NUL", having(metadata=[Ending(0, error=Error("E", "\0"))])),
    "long site": (413, "text", having(metadata=[Site(1, "s" * 5000)])),
    "deep stack": (413, "frames", having(metadata=[Stack(0, 1, "inside", ["f"] * 2000)])),
    "phase": (400, "phase", having(metadata=[Connection(0, 1, "dance", "started", 1)])),
    "block": (400, "zlib", extra_block(struct.pack("<BII8x", 1, 5, 1) + b"rubbish")),
    "many events": (413, "events", extra_block(struct.pack("<BII8x", 1, 65536, 1), 9)),
}


@pytest.mark.parametrize(("status", "words", "build"), BAD.values(), ids=BAD)
def test_a_bad_batch_is_refused_whole(server, status, words, build):
    host = Host()
    host.send(server, [event(0, 1)])
    response = post(server, build(host))
    assert response.status_code == status
    assert words in response.json()["detail"]
    assert "\n" not in response.json()["detail"]
    host.send(server, [event(0, 3)])
    assert [each["seq"] for each in server.events(host.job)] == [1, 3]


def test_the_receipt_tells_the_agent_what_it_needs(server):
    host = Host()
    assert host.send(server) == {
        "attempt": 1,
        "hang_after_s": 2,
        "new_stream": True,
        "report_period_s": 0.5,
        "wants_summaries": False,
    }
    assert host.send(server)["new_stream"] is False


def test_a_large_job_reports_less_often_while_it_moves():
    assert [report_period_s(size, 10, is_moving=True) for size in (8, 1024, 8192)] == [0.5, 1, 2]
    assert report_period_s(8192, 10, is_moving=False) == 1
    assert report_period_s(8192, 2, is_moving=True) == 1


def test_an_oversized_body_is_refused_with_or_without_a_length(server):
    assert post(server, bytes(MAX_BATCH_BYTES + 1)).status_code == 413
    chunks = (bytes(1 << 20) for _ in range(17))
    assert server.request("POST", INGEST_PATH, content=chunks).status_code == 413


def test_an_agent_that_dies_in_mid_request_leaves_no_trace(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST {INGEST_PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900\r\n\r\n"
        connection.sendall(head.encode() + b"RWBATCH")
    assert server.request("GET", INGEST_PATH).status_code == 405
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"rows": [event(0, 2, op=29)]}, "op code 29"),
        ({"rows": [event(0, 2, dtype=200)]}, "dtype code 200"),
        ({"rows": [event(0, 2, reduction=99)]}, "reduction code 99"),
        ({"rows": [event(0, 2, state=77)]}, "state code 77"),
        ({"open": [open_event(1, 0, op=90)]}, "op code 90"),
        ({"heartbeats": [heartbeat(0, activity=99)]}, "activity code 99"),
        ({"lanes": [lane(0, 1, 1, kind=9)]}, "lane kind code 9"),
        ({"leaks": [{"rank": 0, "kind": 99, "count": 5}]}, "leaks kind code 99"),
    ],
)
def test_an_unknown_code_is_refused_by_name(parts, named):
    state = {name: rows for name, rows in parts.items() if name != "rows"}
    batch = Host().batch(parts.get("rows", [event(0, 1)]), **state)
    with pytest.raises(FormatError, match=f"the {named} is unknown;.*upgrade the server"):
        validate_batch(encode_batch(batch))


def test_an_unknown_field_is_ignored_and_an_unknown_kind_of_metadata_is_refused(server):
    batch = Host().batch([event(0, 1)])
    heading = heading_of(batch)
    heading["weather"] = heading["origin"]["rack"] = heading["facts"]["site"][0]["column"] = 1
    assert post(server, with_heading(batch, json.dumps(heading).encode())).status_code == 200
    heading["facts"]["temperature"] = [{"celsius": 80}]
    refusal = post(server, with_heading(batch, json.dumps(heading).encode()))
    assert (refusal.status_code, "'temperature'" in refusal.text) == (400, True)


_SAMPLE = Host("sample").batch([event(0, 1)], open=[open_event(1, 1)])
_EDITS = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=4)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(edits=_EDITS, in_heading=st.booleans())
def test_damaged_bytes_are_read_or_refused_cleanly(edits, in_heading):
    data = encode_batch(_SAMPLE)
    damaged = bytearray(split_batch(data)[0] if in_heading else data)
    for place, value in edits:
        damaged[place % len(damaged)] = value
    try:
        delivery = validate_batch(with_heading(_SAMPLE, damaged) if in_heading else bytes(damaged))
    except FormatError:
        return
    assert max(delivery.joined_ranks) < delivery.origin.world_size
