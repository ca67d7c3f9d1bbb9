"""Spreads the comparison of a huge job's calls over threads. NumPy frees the GIL for most of it."""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rankwatch.server.analysis.matching.summary_matcher import Map
from rankwatch.server.metrics import Counters

_RANKS_A_THREAD = 32_768
_Result = TypeVar("_Result")


def matching_map(world_size: int, counters: Counters) -> Map:
    """The built-in `map` for a job that the monitor's own thread can compare."""
    threads = min(world_size // _RANKS_A_THREAD, os.cpu_count() or 1)
    if threads < 2:
        return map
    pool = ThreadPoolExecutor(threads, "rankwatch-matching")

    def map_on_threads(function: Callable[[Any], _Result], items: Iterable[Any]) -> list[_Result]:
        def timed(item: Any) -> tuple[_Result, float]:
            began_s = time.thread_time()
            return function(item), time.thread_time() - began_s

        results = list(pool.map(timed, items))
        counters.shards_cpu_s += sum(cpu_s for _, cpu_s in results)
        return [result for result, _ in results]

    return map_on_threads
