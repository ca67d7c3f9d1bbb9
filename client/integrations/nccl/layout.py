"""Writes the plugin's `layout.h`: the native hook's, and what a rank without Python must know."""

import json
import struct

from rankwatch.client import job_folder, session
from rankwatch.client.integrations import INTEGRATIONS, nccl
from rankwatch.client.integrations.nccl import launching
from rankwatch.client.integrations.pytorch.native import layout as hook_layout
from rankwatch.client.launch_key import (
    ALL_AND_LOCAL_RANK_COUNTS,
    LAUNCH_VARIABLES,
    LAUNCHER_RANKS_AND_SIZES,
    NODE_COUNT_VARIABLES,
)
from rankwatch.client.settings import KILL_VARIABLES
from rankwatch.protocol import ring, vocabulary

_HOOKED_LIBRARIES = ("/libtorch", "/torchcomms/", "/paddle/")
_START_AGENT = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from rankwatch.client.integrations.nccl.launching import start_agent; start_agent(sys.argv[2])"
)


def header() -> str:
    sizes = ring.Layout(leak_slots=0)
    masters = [name for each in INTEGRATIONS for name in each.master]
    constants = {
        "MAGIC": ring.MAGIC,
        "VERSION": ring.VERSION,
        "RING_SUFFIX": ring.RING_SUFFIX,
        "NOTES_SUFFIX": ring.NOTES_SUFFIX,
        "DIRECT_SUFFIX": ring.DIRECT_SUFFIX,
        "LINKS_SUFFIX": ring.LINKS_SUFFIX,
        "LOG_SLOTS": sizes.log_slots,
        "OPEN_SLOTS": sizes.open_slots,
        "LANE_SLOTS": sizes.lane_slots,
        "OPEN_OFFSET": sizes.open_offset,
        "BYTES_WITHOUT_LOG": ring.Layout(log_slots=0, leak_slots=0).total_bytes,
        "FEWEST_EVENTS": session.RING_EVENTS[0],
        "MOST_EVENTS": session.RING_EVENTS[-1],
        "USUAL_HOST_RANKS": session.USUAL_HOST_RANKS,
        "FLUSH_LIMIT_NS": int(session.FLUSH_LIMIT_UNDER_RUN_S * 1e9),
        "MAX_WORLD_SIZE": vocabulary.MAX_WORLD_SIZE,
        "FOLDER_ID_FACTOR": job_folder.FOLDER_ID_FACTOR,
        "SMALLEST_SHARED_MEMORY_BYTES": job_folder.SMALLEST_SHARED_MEMORY_BYTES,
        "SPARE_BYTES": job_folder.SPARE_BYTES,
        "SPARE_SHARE": job_folder.SPARE_SHARE_BESIDE_RINGS,
        "JOB_ID_VARIABLE": launching.JOB_ID_VARIABLE,
        "BASE_FOLDERS_VARIABLE": launching.BASE_FOLDERS_VARIABLE,
        "SITE_PLUGIN_VARIABLE": nccl.SITE_PLUGIN_VARIABLE,
        "BROADCAST_VARIABLE": nccl.BROADCAST_VARIABLE,
        "START_AGENT_PROGRAM": _START_AGENT,
    }
    lists = {
        "LAUNCHER_VARIABLES[][2]": LAUNCHER_RANKS_AND_SIZES,
        "HOOKED_LIBRARIES[]": _HOOKED_LIBRARIES,
        "REPORTED_VARIABLES[]": [
            *LAUNCH_VARIABLES,
            *KILL_VARIABLES,
            *masters,
            "CUDA_VISIBLE_DEVICES",
        ],
        "ALL_AND_LOCAL_RANK_COUNTS[][2]": ALL_AND_LOCAL_RANK_COUNTS,
        "NODE_COUNT_VARIABLES[]": NODE_COUNT_VARIABLES,
    }
    braces = str.maketrans("[]", "{}")
    link_row = struct.Struct("<" + "".join(code for _, code in ring.LINK_FIELDS))
    lines = [
        "namespace rankwatch {",
        *(f"constexpr auto {name} = {json.dumps(value)};" for name, value in constants.items()),
        *(
            f"constexpr const char* {name} = {json.dumps(texts).translate(braces)};"
            for name, texts in lists.items()
        ),
        *hook_layout.struct_lines("LinkRow", ring.LINK_FIELDS, link_row),
        "}\n",
    ]
    return hook_layout.header() + "\n".join(lines)
