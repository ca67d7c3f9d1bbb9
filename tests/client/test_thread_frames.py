import gc
import subprocess
import sys
import threading
import weakref

from rankwatch.client.recorder.thread_frames import current_frames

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
    assert current_frames() == {} and gc.isenabled()
gc.disable()
assert current_frames() == {} and not gc.isenabled()
"""


def test_a_collection_cannot_deadlock_the_process():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=30)


def test_a_threads_locals_are_freed_without_a_collection_after_its_frames_were_taken():
    tensors, entered, may_return = weakref.WeakSet(), threading.Event(), threading.Event()

    def step():
        tensor = threading.Event()
        tensors.add(tensor)
        entered.set()
        may_return.wait()

    trainer, thresholds = threading.Thread(target=step), gc.get_threshold()
    gc.set_threshold(0)
    try:
        trainer.start()
        entered.wait()
        has_frames = trainer.ident in current_frames()
        may_return.set()
        trainer.join()
        assert (has_frames, len(tensors)) == (True, 0)
    finally:
        gc.set_threshold(*thresholds)
