"""Writes `layout.h`, so that the C++ side repeats none of the protocol's or the trace's numbers."""

import json
from collections.abc import Iterator, Sequence
from struct import Struct

from rankwatch.client import poller
from rankwatch.client.cuda import driver, event_pool, tasks, trace
from rankwatch.client.integrations.pytorch import communicators, launches, operators
from rankwatch.client.recorder import call_stacks, error_writer, recorder, ring_writer
from rankwatch.client.recorder.call_sites import CodeOwner
from rankwatch.client.recorder.ring_writer import SlotTable
from rankwatch.protocol import ring, splits, vocabulary
from rankwatch.protocol.vocabulary import (
    DeviceFlag,
    Dtype,
    Flag,
    LaneFlag,
    LaneKind,
    LeakKind,
    Op,
    Reduction,
    State,
)

# From PyTorch's stable C interface, so that no CUDA header is needed.
STREAM_FUNCTION = "aoti_torch_get_current_cuda_stream"
TORCH_GPU_LIBRARY = "libtorch_cuda.so"

_CODES = (
    DeviceFlag, Dtype, Flag, LeakKind, LaneFlag, LaneKind, Op, CodeOwner, Reduction, State,
    SlotTable, ring.Word,
)  # fmt: skip
_ROWS = {
    "Record": (ring.RECORD_FIELDS, ring.RECORD),
    "LaneRow": (ring.LANE_FIELDS, ring.LANE),
    "LeakRow": (ring.LEAK_FIELDS, ring.LEAKS),
}
_TYPES = {
    "B": "uint8_t", "H": "uint16_t", "i": "int32_t", "I": "uint32_t", "q": "int64_t",
    "Q": "uint64_t", "h": "int16_t",
}  # fmt: skip
_CONSTANTS = {
    event_pool: "DRIFT REFERENCE_AGE_NS",
    driver: "DISABLE_TIMING LEGACY_STREAM_IN_CAPTURE NOT_READY RELAXED_CAPTURE",
    launches: "ABORTED MAX_STREAMS",
    operators: "GLOO_TRANSPORT",
    poller: "INTERRUPTIBLE_S",
    recorder: "KEPT_DESTROYED_GROUPS",
    error_writer: "MAX_ERROR_CHARS",
    ring: "HEADER_BYTES SPLITS_BYTES",
    splits: "CHECKSUM_SHIFT HAS_CHECKSUM HAS_SURPLUS MAX_EXACT_MEMBERS MODULUS "
    "SHORT_BITS SHORT_MODULUS",
    ring_writer: "MAX_NOTES_BYTES",
    call_stacks: "MAX_CACHED MAX_CALLERS MAX_LIBRARY_FRAMES",
    tasks: "NEGLIGIBLE_NS NOTICEABLE_WAIT_NS",
    trace: "DOUBT_AFTER_NS FIRST_ROUND_EVENTS HUNG_AFTER_NS LAST_CHANCE_S LONGEST_PAUSE_S "
    "LOOK_AHEAD MAX_TASKS PAUSE_SHARE_OF_AGE SHORTEST_PAUSE_S SHORTEST_PROBE_PAUSE_S STOP_LIMIT_S",
    vocabulary: "FIRST_POINT_TO_POINT MAX_SHAPE_DIMENSIONS NO_PEER",
}


def header() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    yield "#pragma once"
    yield "#include <cstdint>"
    yield 'static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the ring is little-endian");'
    yield "namespace rankwatch {"
    for codes in _CODES:
        members = getattr(codes, "__members__", vars(codes)).items()
        values = ", ".join(f"{name} = {int(value)}" for name, value in members if name.isupper())
        yield f"namespace {codes.__name__} {{ constexpr int {values}; }}"
    for name, (fields, row) in _ROWS.items():
        yield from struct_lines(name, fields, row)
    for module, names in _CONSTANTS.items():
        for name in names.split():
            yield f"constexpr auto {name} = {json.dumps(getattr(module, name))};"
    yield f"constexpr uint64_t WEIGHT_MIXER = {splits.WEIGHT_MIXER}ULL;"
    yield f'constexpr auto STREAM_FUNCTION = "{STREAM_FUNCTION}";'
    yield f'constexpr auto TORCH_GPU_LIBRARY = "{TORCH_GPU_LIBRARY}";'
    yield f"constexpr int DEVICE_FAULTS[] = {{{json.dumps(sorted(driver.DEVICE_FAULTS))[1:-1]}}};"
    errors = json.dumps(list(communicators.GROUP_ERRORS.values()))[1:-1]
    yield f"constexpr const char* NCCL_ERRORS[] = {{nullptr, {errors}}};"
    yield "}"


def struct_lines(name: str, fields: Sequence[tuple[str, str]], row: Struct) -> Iterator[str]:
    yield f"struct {name} {{ {' '.join(f'{_TYPES[code]} {each};' for each, code in fields)} }};"
    yield f"static_assert(sizeof({name}) == {row.size});"
