"""The phrases that findings are made of."""

import signal
from collections.abc import Sequence

import numpy as np

from rankwatch.matching.arrays import runs
from rankwatch.protocol.metadata import Error
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import NO_PEER, Code, DeviceFlag, Dtype, Op, Reduction

_MAX_RUNS = 6
_MAX_MESSAGE_CHARS = 160


def word(vocabulary: type[Code], code: int) -> str:
    return vocabulary(int(code)).word


def ranks_phrase(ranks: Sequence[int] | Column) -> str:
    """Sorted ranks as "rank 2", "ranks 0-3 and 7", or their first few and how many more."""
    numbers = np.asarray(ranks)
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    if not len(numbers):
        return "no rank"
    starts, _ = runs(numbers - np.arange(len(numbers)))
    ends = np.append(starts[1:], len(numbers))[:_MAX_RUNS]
    parts: list[str] = []
    for start, end in zip(starts, ends, strict=False):
        run = numbers[start:end]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if ends[-1] < len(numbers):
        parts.append(f"{len(numbers) - ends[-1]:,} more")
    return "ranks " + join(parts)


def join(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def subject(ranks: Sequence[int] | Column, singular: str, plural: str) -> str:
    return f"{ranks_phrase(ranks)} {singular if len(ranks) == 1 else plural}"


def several(ranks: Sequence[int], verb: str, of_first: str) -> str:
    """What is said of the first rank, led by what all of them do if there are more."""
    return of_first if len(ranks) == 1 else f"{ranks_phrase(ranks)} {verb} ({of_first})"


def sentence(text: str) -> str:
    return text[0].upper() + text[1:] + "."


def at(site: str | None) -> str:
    return f" at {site}" if site else ""


def duration(microseconds: float) -> str:
    seconds = microseconds / 1e6
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{int(seconds)} s" if seconds < 120 else f"{int(seconds / 60)} min"


def measured(microseconds: float) -> str:
    """A measured time, to two digits or more. `duration` rounds down, as suits a growing age."""
    value, unit = (
        (microseconds / 1e3, "ms") if microseconds < 999_500 else (microseconds / 1e6, "s")
    )
    return f"{value:.2g} {unit}" if value < 9.95 else f"{value:,.0f} {unit}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def first_line(message: str) -> str:
    """A message's first line. For an error of NCCL's, the first line of its cause."""
    cause = message.partition("\nLast error:")[2].strip()
    line = (cause or message.strip()).partition("\n")[0].rstrip(".")
    return line if len(line) <= _MAX_MESSAGE_CHARS else line[:_MAX_MESSAGE_CHARS] + "…"


def raised(error: Error) -> str:
    message = f" ({first_line(error.message)})" if error.message else ""
    return f"raised {error.type}{message}{at(error.site)}"


def shape_of(call: np.void) -> list[int]:
    return [int(call[f"dim{axis}"]) for axis in range(min(call["ndim"], 4))]


def operation(call: np.void, group: str) -> str:
    """Where a rank waits, as "all_reduce #6 of group 0" or "a receive from rank 3"."""
    if call["op"] == Op.RENDEZVOUS:
        return "the rendezvous"
    if call["op"] == Op.CREATE_GROUP:
        return (
            f"split #{call['seq']} of group {group}"
            if call["seq"]
            else f"the creation of group {group}"
        )
    building = call["device_flags"] & (DeviceFlag.BUILDING | DeviceFlag.PAIR) == DeviceFlag.BUILDING
    if building and call["op"] in (Op.SEND, Op.RECV):
        return f"the first batch of group {group}"
    text = _communication(call, group)
    is_replayed = call["device_flags"] & DeviceFlag.REPLAYED
    return f"the replay of a CUDA graph, up to {text}" if is_replayed else text


def _communication(call: np.void, group: str) -> str:
    if call["op"] == Op.SEND:
        return f"a send to rank {call['peer']}"
    if call["op"] == Op.RECV:
        return "a receive from " + (
            "any rank" if call["peer"] == NO_PEER else f"rank {call['peer']}"
        )
    return f"{word(Op, call['op'])} #{call['seq']} of group {group}"


def arguments(call: np.void, fields: Sequence[str]) -> str:
    """A call, with only those of its arguments that differ from another's."""
    text = word(Op, call["op"])
    if "count" in fields or "shape" in fields:
        shape = shape_of(call)
        text += f" of shape {shape}" if len(shape) > 1 else f" of {call['count']:,} elements"
    if "dtype" in fields:
        text += f" in {word(Dtype, call['dtype'])}"
    if "reduction" in fields:
        text += f" with {word(Reduction, call['reduction']).upper()}"
    if "peer" in fields:
        text += f" with root {call['peer']}"
    return text
