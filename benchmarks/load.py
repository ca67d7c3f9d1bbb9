"""Sends a simulated job to a running server, in real time and in the real wire format.

    python benchmarks/load.py [--server URL] [--job NAME] [--ranks 1024] [--seconds 30]
                              [--stall-at SECOND] [--straggler RANK]

Each host has a connection of its own, and sends a batch again until it is acknowledged. As an
agent does, it sends what has gathered meanwhile as one batch, with its newest state.
"""

import argparse
import asyncio
import os
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import msgspec
import uvloop
from cluster import BOOT_US, Cluster, Report

from rankwatch.protocol.batch import Batch, Clock, encode_batch, join_batch, split_batch
from rankwatch.protocol.endpoint import DEFAULT_SERVER, INGEST_PATH

_PATIENCE_S = 30.0  # after the last batch was due
_RETRY_S = 1.0  # as the server asks


@dataclass(slots=True)
class Packet:
    """A batch that lacks only its clock, so that sending it costs little."""

    stream: str
    due_us: int
    taken_us: int
    events: int
    heading: dict[str, msgspec.Raw]
    state: bytes
    blocks: list[tuple[int, bytes]]
    is_hurried: bool

    @classmethod
    def of(cls, report: Report) -> "Packet":
        batch = Batch(report.origin, Clock(0, 0, 0), report.state, report.metadata, report.blocks)
        text, state, blocks = split_batch(
            encode_batch(replace(batch, is_hurried=report.is_hurried))
        )
        heading = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        times_us = (report.due_us, report.taken_us)
        return cls(
            report.origin.stream,
            *times_us,
            report.events,
            heading,
            state,
            blocks,
            report.is_hurried,
        )

    def followed_by(self, later: "Packet") -> "Packet":
        """Only a host's first packet has metadata, so the earlier heading serves both."""
        events, blocks = self.events + later.events, self.blocks + later.blocks
        return replace(
            later, due_us=self.due_us, heading=self.heading, events=events, blocks=blocks
        )


@dataclass
class Sent:
    began_s: float = field(default_factory=time.monotonic)  # when the hosts' clocks read BOOT_US
    events: int = 0  # acknowledged
    retries: int = 0
    delays_s: list[float] = field(default_factory=list)  # from due to acknowledged

    def moment_s(self, host_us: int) -> float:
        return self.began_s + (host_us - BOOT_US) / 1e6


async def send(server: str, packets: Iterable[Packet], sent: Sent) -> None:
    """Raises TimeoutError if the server does not take everything."""
    queues: dict[str, asyncio.Queue[Packet | None]] = {}
    hosts = []
    for packet in packets:
        early_s = sent.moment_s(packet.due_us) - time.monotonic()
        await asyncio.sleep(early_s if early_s > 0.002 else 0)
        if (queue := queues.get(packet.stream)) is None:
            queue = queues[packet.stream] = asyncio.Queue()
            hosts.append(asyncio.create_task(_be_host(server, queue, sent)))
        queue.put_nowait(packet)
    for queue in queues.values():
        queue.put_nowait(None)
    await asyncio.wait_for(asyncio.gather(*hosts), _PATIENCE_S)


async def _be_host(server: str, queue: asyncio.Queue[Packet | None], sent: Sent) -> None:
    url = urlsplit(server)
    head = f"POST {INGEST_PATH} HTTP/1.1\r\nHost: {url.netloc}\r\n"
    if token := os.environ.get("RANKWATCH_TOKEN"):
        head += f"Authorization: Bearer {token}\r\n"
    writer = None
    packet = await queue.get()
    while packet is not None:
        while not queue.empty():
            if (later := queue.get_nowait()) is None:
                queue.put_nowait(None)  # the end, which comes after this packet
                break
            packet = packet.followed_by(later)
        try:
            if writer is None:
                reader, writer = await asyncio.open_connection(url.hostname, url.port)
            body = _encode(packet, sent)
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            status, answer = await _read_answer(reader)
        except (OSError, asyncio.IncompleteReadError):
            status, writer = 503, None
        if status == 200:
            sent.events += packet.events
            sent.delays_s.append(time.monotonic() - sent.moment_s(packet.due_us))
            packet = await queue.get()
        elif status == 503:
            sent.retries += 1
            await asyncio.sleep(_RETRY_S * random.uniform(1, 1.5))
        else:
            raise RuntimeError(f"the server answered {status}: {answer.decode()}")
    if writer is not None:
        writer.close()


def _encode(packet: Packet, sent: Sent) -> bytes:
    sent_us = max(BOOT_US + round((time.monotonic() - sent.began_s) * 1e6), packet.taken_us)
    clock = Clock(packet.taken_us, sent_us, time.time_ns() // 1000)
    heading = msgspec.json.encode(packet.heading | {"clock": clock})
    return join_batch(heading, packet.state, packet.blocks, is_hurried=packet.is_hurried)


async def _read_answer(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = int(head.partition(b"content-length:")[2].partition(b"\r")[0])
    return int(head.split(maxsplit=2)[1]), await reader.readexactly(length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", default=DEFAULT_SERVER)
    parser.add_argument("--job", default="load")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--stall-at", type=int, metavar="SECOND")
    parser.add_argument("--straggler", type=int, metavar="RANK")
    args = parser.parse_args()
    try:
        cluster = Cluster(args.job, args.ranks, stall_step=args.stall_at, straggler=args.straggler)
    except ValueError as error:
        parser.error(str(error))
    sent = Sent()
    uvloop.run(send(args.server, map(Packet.of, cluster.reports(args.seconds)), sent))
    print(
        f"{sent.events} events were acknowledged, after {sent.retries} retries; "
        f"the slowest batch took {max(sent.delays_s):.2f} s"
    )


if __name__ == "__main__":
    main()
