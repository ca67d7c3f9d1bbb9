"""What the arguments of each `c10d::` operator mean. This is the only place that decides it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankwatch.client.recorder import Call
from rankwatch.protocol.ring import CHECK_MASK
from rankwatch.protocol.vocabulary import MAX_SHAPE_DIMENSIONS, NO_PEER, Dtype, Flag, Op, Reduction


@dataclass(frozen=True)
class Meaning:
    op: Op
    methods: str  # the names in ProcessGroup through which Python reaches the operator
    data: str = ""  # the argument whose elements are counted
    per_rank: str = ""  # the argument that may give each rank a size of its own


_REDUCE_SCATTER = "reduce_scatter _reduce_scatter_base reduce_scatter_single"
_ALL_GATHER = "allgather _allgather_base all_gather_single"
MEANINGS = {
    "allreduce_": Meaning(Op.ALL_REDUCE, "allreduce", "tensors"),
    "allreduce_coalesced_": Meaning(Op.ALL_REDUCE, "allreduce_coalesced", "tensors"),
    "broadcast_": Meaning(Op.BROADCAST, "broadcast", "tensors"),
    "reduce_": Meaning(Op.REDUCE, "reduce", "tensors"),
    "allgather_": Meaning(Op.ALL_GATHER, _ALL_GATHER, "input_tensors", "output_tensors"),
    "_allgather_base_": Meaning(Op.ALL_GATHER, _ALL_GATHER, "input_tensor"),
    "allgather_coalesced_": Meaning(Op.ALL_GATHER, "allgather_coalesced", "input_list"),
    "allgather_into_tensor_coalesced_": Meaning(
        Op.ALL_GATHER, "allgather_into_tensor_coalesced all_gather_single_coalesced", "inputs"
    ),
    "reduce_scatter_": Meaning(Op.REDUCE_SCATTER, _REDUCE_SCATTER, "input_tensors"),
    "_reduce_scatter_base_": Meaning(Op.REDUCE_SCATTER, _REDUCE_SCATTER, "input_tensor"),
    "reduce_scatter_tensor_coalesced_": Meaning(
        Op.REDUCE_SCATTER,
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced",
        "inputs",
    ),
    "alltoall_": Meaning(Op.ALL_TO_ALL, "alltoall", "input_tensors", "input_tensors"),
    "alltoall_base_": Meaning(
        Op.ALL_TO_ALL, "alltoall_base all_to_all_single", "input", "input_split_sizes"
    ),
    "gather_": Meaning(Op.GATHER, "gather", "input_tensors"),
    "scatter_": Meaning(Op.SCATTER, "scatter", "output_tensors"),
    "barrier": Meaning(Op.BARRIER, "barrier"),
    "monitored_barrier_": Meaning(Op.MONITORED_BARRIER, "monitored_barrier"),
    "send": Meaning(Op.SEND, "send", "tensors"),
    "recv_": Meaning(Op.RECV, "recv", "tensors"),
    "recv_any_source_": Meaning(Op.RECV, "recv_anysource", "tensors"),
}
_UNKNOWN = Meaning(Op.OTHER, "")
_NO_DIMENSIONS = (0,) * MAX_SHAPE_DIMENSIONS


class Codes:
    """Translates torch's dtypes and reductions."""

    def __init__(self, torch: Any) -> None:
        self.dtypes = {
            getattr(torch, code.word): code for code in Dtype if hasattr(torch, code.word)
        }
        kinds = torch._C._distributed_c10d.ReduceOp.RedOpType.__members__
        self.reductions = {
            int(kind): Reduction.__members__.get(name.replace("PRODUCT", "PROD"), Reduction.OTHER)
            for name, kind in kinds.items()
        }
        # Older releases hand the dispatcher a reduction that Python cannot look into.
        self.shows_reductions: bool = torch.classes.c10d.ReduceOp()._has_method("op")


class Operator:
    """Reads one operator's positional arguments, by the names in its schema."""

    def __init__(self, name: str, argument_names: Sequence[str], codes: Codes) -> None:
        meaning = MEANINGS.get(name, _UNKNOWN)
        index = {argument: position for position, argument in enumerate(argument_names)}
        self.op = meaning.op
        self.methods = frozenset(meaning.methods.split())
        self.group_index = index["process_group"]
        self._codes = codes
        self._data = index[meaning.data] if meaning.data else None
        self._per_rank = index[meaning.per_rank] if meaning.per_rank else None
        self._received_splits = index.get("output_split_sizes")
        self._reduction = index.get("reduce_op") if codes.shows_reductions else None
        self._peer = index.get("root_rank", index.get("dst", index.get("src")))
        self._tag = index.get("tag")
        self._async = index.get("async_op")

    def is_synchronous(self, args: Sequence[Any]) -> bool:
        # The dispatcher leaves out trailing arguments that have their default.
        return self._async is not None and self._async < len(args) and not args[self._async]

    def describe(self, args: Sequence[Any], members: list[int]) -> tuple[Call, int]:
        """The call, with its root or peer as a global rank, and its flags."""
        if self._data is None:
            on_device = not getattr(args[0], "is_cpu", True)
            return Call(op=self.op), Flag.DEVICE * on_device
        peer = NO_PEER
        if self._peer is not None and 0 <= args[self._peer] < len(members):
            peer = members[args[self._peer]]
        tensors = _flatten(args[self._data])
        if not tensors:
            return Call(peer=peer, op=self.op), 0
        first = tensors[0]
        flags = 0 if first.is_cpu else Flag.DEVICE
        if self._per_rank is not None and self._is_uneven(args, self._per_rank):
            flags |= Flag.UNEVEN
        elements = size_bytes = 0
        for tensor in tensors:
            count = tensor.numel()
            elements += count
            size_bytes += count * tensor.element_size()
        shape = tuple(first.shape) if len(tensors) == 1 else (elements,)
        if len(shape) > MAX_SHAPE_DIMENSIONS or elements > CHECK_MASK:
            shape = ()
        reduction = Reduction.NONE
        if self._reduction is not None:
            reduction = self._codes.reductions.get(args[self._reduction].op(), Reduction.OTHER)
        tag = 0 if self._tag is None else args[self._tag]
        dtype = self._codes.dtypes.get(first.dtype, Dtype.OTHER)
        dimensions = (shape + _NO_DIMENSIONS)[:MAX_SHAPE_DIMENSIONS]
        return Call(
            elements, size_bytes, peer, tag, self.op, dtype, reduction, len(shape), *dimensions
        ), flags

    def gpu_of(self, args: Sequence[Any]) -> int | None:
        """The CUDA device of a call that `describe` found to be on a device, if it is one."""
        tensor = args[0] if self._data is None else _flatten(args[self._data])[0]
        return tensor.get_device() if tensor.is_cuda else None

    def _is_uneven(self, args: Sequence[Any], per_rank: int) -> bool:
        if self._received_splits is not None:
            return bool(args[per_rank] or args[self._received_splits])
        if self.op == Op.ALL_TO_ALL:  # a list gives every peer a size of its own
            return True
        return len({tensor.numel() for tensor in _flatten(args[per_rank])}) > 1


def _flatten(value: Any) -> list[Any]:
    if type(value) is not list:
        return [value]
    if value and type(value[0]) is list:
        return [tensor for tensors in value for tensor in tensors]
    return value
