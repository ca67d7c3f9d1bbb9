import subprocess
import sys

PROGRAM = """
import gc, threading
from rankwatch.client.recorder.thread_frames import current_frames

for allocations in range(12):  # one of these would start a collection inside Python's lock
    gc.set_threshold(100_000)
    gc.collect()
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    assert current_frames() and gc.isenabled()
gc.disable()
assert current_frames() and not gc.isenabled()
"""


def test_a_collection_cannot_deadlock_the_process():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=30)
