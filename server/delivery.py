"""Turns a request's body into a checked delivery, with what the store indexes it by."""

from dataclasses import dataclass

import msgspec

from rankwatch.protocol import validation
from rankwatch.protocol.batch import MAX_BATCH_EVENTS, Clock, Origin, decode_state, split_batch
from rankwatch.protocol.blocks import FormatError, TooLargeError, count_events, decode_block
from rankwatch.protocol.facts import FACT_TYPES, Ending, Fact, Process
from rankwatch.protocol.tables import LOSS_REASONS

MAX_BATCH_FACTS = 100_000


class _Heading(msgspec.Struct):
    origin: Origin
    clock: Clock
    behind: bool = False
    facts: dict[str, msgspec.Raw] = {}


_HEADING = msgspec.json.Decoder(_Heading)
_FACT_LISTS = {
    kind: msgspec.json.Decoder(list[fact_type])  # type: ignore[valid-type]
    for kind, fact_type in FACT_TYPES.items()
}


@dataclass(frozen=True)
class SentBlock:
    number: int
    data: bytes
    events: int
    first_us: int
    last_us: int
    first_rank: int
    last_rank: int


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """A valid batch. Times are as sent."""

    origin: Origin
    clock: Clock
    behind: bool
    state: bytes
    facts: list[Fact]  # no two with the same kind and key
    blocks: list[SentBlock]  # no two with the same number
    joined_ranks: frozenset[int]
    dropped: dict[str, int]
    first_event_us: int

    @property
    def first_start_us(self) -> int | None:
        starts = (fact.started_us for fact in self.facts if isinstance(fact, Process))
        return min(filter(None, starts), default=None)

    @property
    def first_exit_us(self) -> int | None:
        exits = (fact.exited_us for fact in self.facts if isinstance(fact, Ending))
        return min(filter(None, exits), default=None)


def read_delivery(body: bytes) -> Delivery:
    """Raises FormatError, or its kind TooLargeError, if any part of the batch is wrong."""
    heading_json, encoded_state, numbered_blocks = split_batch(body)
    heading, facts = _read_heading(heading_json)
    validation.check_origin(heading.origin)
    validation.check_clock(heading.clock)
    world_size = heading.origin.world_size
    for fact in facts:
        validation.check_fact(fact, world_size)
    state = decode_state(encoded_state)
    validation.check_state(state, world_size)
    if sum(count_events(data) for _, data in numbered_blocks) > MAX_BATCH_EVENTS:
        raise TooLargeError(f"a batch holds more than {MAX_BATCH_EVENTS} events")
    blocks: dict[int, SentBlock] = {}
    for number, data in numbered_blocks:
        blocks.setdefault(number, _read_block(number, data, world_size))
    pulses = state.pulses
    joined = set(pulses["rank"][pulses["joined"] != 0].tolist())
    joined.update(fact.rank for fact in facts if isinstance(fact, Process) and fact.joined)
    first_open_us = int(state.open["enqueued_us"].min(initial=heading.clock.taken_us))
    return Delivery(
        origin=heading.origin,
        clock=heading.clock,
        behind=heading.behind,
        state=encoded_state,
        facts=list({(type(fact), fact.key): fact for fact in facts}.values()),
        blocks=list(blocks.values()),
        joined_ranks=frozenset(joined),
        dropped={reason: sum(pulses[name].tolist()) for name, reason in LOSS_REASONS.items()},
        first_event_us=min([first_open_us, *(block.first_us for block in blocks.values())]),
    )


def _read_heading(text: bytes) -> tuple[_Heading, list[Fact]]:
    facts: list[Fact] = []
    part = "the heading is"
    try:
        heading = _HEADING.decode(text)
        for kind, listed in heading.facts.items():
            if kind in _FACT_LISTS:  # a newer agent may know more kinds
                part = f"the {kind} facts are"
                facts += _FACT_LISTS[kind].decode(listed)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"{part} not valid: {str(error)[:200]}") from None
    if len(facts) > MAX_BATCH_FACTS:
        raise TooLargeError(f"a batch holds more than {MAX_BATCH_FACTS} facts")
    return heading, facts


def _read_block(number: int, data: bytes, world_size: int) -> SentBlock:
    events = decode_block(data)
    validation.check_events(events, world_size)
    enqueued_us, finished_us, ranks = events["enqueued_us"], events["finished_us"], events["rank"]
    last_us = finished_us.max(where=finished_us != 0, initial=enqueued_us.max())
    return SentBlock(
        number=number,
        data=data,
        events=len(events),
        first_us=int(enqueued_us.min()),
        last_us=int(last_us),
        first_rank=int(ranks.min()),
        last_rank=int(ranks.max()),
    )
