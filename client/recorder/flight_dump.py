"""Writes what PyTorch's Flight Recorder holds to a file for the agent, before a kill."""

import base64
import json
import pickle
import sys
import threading
import zlib

from rankwatch.client.recorder.ring_writer import RingWriter
from rankwatch.client.safety import guarded
from rankwatch.protocol.ring import DUMP_KIND

_DUMP_FUNCTIONS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}


def start_dump(writer: RingWriter, request: int) -> None:
    """Dumps on a thread of its own, because a dump queries CUDA, which can block."""
    threading.Thread(target=_dump, args=(writer, request), name="rankwatch", daemon=True).start()


@guarded
def _dump(writer: RingWriter, request: int) -> None:
    c10d = sys.modules.get("torch._C._distributed_c10d")
    # To name frames PyTorch imports Inductor. That takes seconds, and would look like work.
    with_frames = "torch._inductor" in sys.modules
    packed = {}
    try:
        for backend, name in _DUMP_FUNCTIONS.items():
            if dump_trace := getattr(c10d, name, None):
                # As JSON, so that nobody is handed a pickle that came over the network.
                dump = pickle.loads(dump_trace(True, with_frames, False))
                if dump.get("entries"):
                    text = json.dumps(dump, separators=(",", ":"))
                    packed[backend] = base64.b64encode(zlib.compress(text.encode())).decode()
    finally:
        writer.replace_note(DUMP_KIND, {"request": request, "packed": packed})
