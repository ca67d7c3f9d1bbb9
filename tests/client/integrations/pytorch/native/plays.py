"""The ranks of test_hot_path.py and test_sharing.py."""

import _thread
import ctypes
import os
import signal
import sys
import threading
import time

import numpy as np
import torch
import torch.distributed as dist

import rankwatch
from rankwatch import collectives
from rankwatch.client import session
from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.protocol.ring import Word
from rankwatch.protocol.vocabulary import State
from tests.support.own_ring import records
from tests.support.rank_programs import run_programs

torch.set_num_threads(1)


def calls_of_ours(action):
    """The names of our Python functions that the action's thread runs."""
    home, names = os.path.dirname(rankwatch.__file__), set()

    def note(frame, event, argument):
        if frame.f_code.co_filename.startswith(home):
            names.add(frame.f_code.co_name)

    sys.setprofile(note)
    action()
    sys.setprofile(None)
    return sorted(names - {"on_garbage_collection", "guard"})


def second_time(rank):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

    def step():
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(torch.ones(1))
        dist.reduce_scatter(torch.ones(1), [torch.ones(1)] * 2, async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)

    return [calls_of_ours(step) for _ in range(4)]


def slow_to_return(rank):
    """The poll thread runs between the hook's last line and the caller's getting the handle."""
    dist.init_process_group("gloo")

    def hold_up(frame, event, argument):
        if event == "return" and frame.f_code.co_name == "kernel":
            beats, words = set(), session.current.recorder.writer.words
            while len(beats) < 3:
                beats.add(words[Word.HEARTBEAT_NS])
                time.sleep(0.01)

    sys.setprofile(hold_up)
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    dist.reduce_scatter(torch.ones(1), [torch.ones(1)] * 2, async_op=True).wait()
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    sys.setprofile(None)


def gil_held(rank):
    dist.init_process_group("gloo")
    dist.barrier()
    time.sleep(0.3 * rank)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    ctypes.PyDLL(None).sleep(3)
    awake_ns = time.monotonic_ns()
    work.wait()
    return (awake_ns - records()[-1].finished_ns) / 1e9


def frameless_thread(rank):
    """As a GPU's autograd thread: Python knows it, and it runs no Python."""
    dist.init_process_group("gloo")
    sites = session.current.recorder.sites
    (done := threading.Lock()).acquire()

    def release_when_completed():
        while [each.state for each in records()] != [State.COMPLETED]:
            time.sleep(0.01)
        done.release()

    # Another thread polls, so that the main one is in this frame whenever the call is made.
    threading.Thread(target=release_when_completed).start()
    _thread.start_new_thread(dist.group.WORLD.allreduce, ([torch.ones(1)],))
    done.acquire()
    return sites.text(records()[0].site)


def stacks_of_threads(rank):
    """The hook's site and Python's own, behind many frames; and the site of a call in backward."""
    dist.init_process_group("gloo")
    sites, results = session.current.recorder.sites, []

    def behind(path, name="f"):
        names = {}
        exec(compile(f"def {name}(then, *rest): return then(*rest)", path, "exec"), names)
        return names[name]

    def both(*wrappers):
        def find(_):
            return sites.find(sys._getframe(1))

        found = [
            wrappers[0](*wrappers[1:], last, torch.ones(1)) for last in (dist.all_reduce, find)
        ]
        results.append([records()[-1].site, found[1]])

    def wait_as_in_backward(done):
        in_backward = behind(torch.__file__, "_engine_run_backward")
        in_backward(done.acquire)

    user, library, internal = map(behind, ["/src/a.py", "/site-packages/b.py", torch.__file__])
    for wrappers in ([user, internal] * 9, [user, *[library, internal] * 12]):
        both(*wrappers)
        thread = threading.Thread(target=both, args=wrappers)
        thread.start()
        thread.join()
    (done := threading.Lock()).acquire()
    trainer = threading.Thread(target=wait_as_in_backward, args=(done,))
    trainer.start()
    while sys._current_frames()[trainer.ident].f_code.co_name != "_engine_run_backward":
        time.sleep(0.01)
    _thread.start_new_thread(dist.group.WORLD.allreduce, ([torch.ones(1)],))
    while [each.state for each in records()] != [State.COMPLETED] * 5:
        time.sleep(0.01)
    done.release()
    return results, sites.text(records()[-1].site)


def signal_inside_the_hook(rank):
    dist.init_process_group("gloo")
    dist.barrier()

    def on_alarm(number, frame):
        raise TimeoutError("the user's own")

    def interrupted(self, path):
        CodeMap.owner = owner
        signal.raise_signal(signal.SIGALRM)

    owner, CodeMap.owner = CodeMap.owner, interrupted
    os.environ["RANKWATCH_STRICT"] = "0"
    signal.signal(signal.SIGALRM, on_alarm)
    try:
        exec(compile("dist.all_reduce(torch.ones(1))", "unseen.py", "exec"))
    except TimeoutError as error:
        return str(error)
    return "it was swallowed"


def methods_as_unwatched(rank):
    dist.init_process_group("gloo")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    try:
        work.wait("soon")
    except TypeError as error:
        complaint = str(error).splitlines()[0]

    class Mine(dist.Work):
        def wait(self, timeout=None):
            return "mine"

    return [
        complaint,
        work.wait(),
        work.is_completed(),
        Mine().wait(),
        "timeout" in work.wait.__doc__,
    ]


def beside_the_library(rank):
    with collectives.init("gloo") as comm:
        handle = comm.all_reduce(np.ones(3), async_op=True)  # open while the ring is handed over
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        handle.wait()
        for _ in range(200):
            work = dist.all_reduce(torch.ones(2), async_op=True)
            with rankwatch.span("both"):
                comm.all_reduce(np.ones(3))
            work.wait()
        dist.destroy_process_group()


def many_groups(rank):
    """More than the table of lanes would hold, if those of destroyed groups were kept."""
    session.ring_layout = lambda: session.Layout(lane_slots=80)
    dist.init_process_group("gloo")
    for _ in range(100):
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)
    return session.current.recorder.writer.words[session.Word.INCOMPLETE]


def another_job(rank):
    """The process ends as one rank of two, and goes on as the only rank of a job of its own."""
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(2))
    dist.destroy_process_group()
    if rank == 1:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
    return [[each.seq, each.count, each.state] for each in records()]


if __name__ == "__main__":
    run_programs(globals())
