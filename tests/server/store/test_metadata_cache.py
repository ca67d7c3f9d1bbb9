"""What is worked out from an attempt's metadata is kept until that metadata changes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rankwatch.protocol.metadata import Group, Process, Site
from rankwatch.server.store import Store
from tests.support.history import Run


def groups_of(run, store):
    with store.reading() as reader:
        return reader.groups(run.job)


def test_groups_are_read_again_only_after_a_change(each_api):
    run, store = Run(each_api, 2), each_api.store
    run.report(1)
    first = groups_of(run, store)
    run.metadata = [Site(77, "other.py:1 in main")]
    run.report(2)
    assert groups_of(run, store) is first
    for at_us, members in ((3, "0"), (4, "0-1")):
        run.metadata = [Group(5, "tp", members, "nccl")]
        run.report(at_us)
        assert groups_of(run, store).by_id[5].members == members


def test_a_reader_that_a_later_one_has_overtaken_reads_no_groups_again(each_api):
    run, store = Run(each_api, 1), each_api.store
    run.report(1)
    with store.reading() as earlier, ThreadPoolExecutor(1) as pool:
        first = earlier.groups(run.job)
        run.report(2)
        assert pool.submit(groups_of, run, store).result() is first
        assert earlier.groups(run.job) is first


def test_readers_that_ask_at_once_share_one_computation(api):
    run, all_asking = Run(api, 1), threading.Barrier(4)
    run.report(1)
    job = run.job

    def compute(reader, job):
        return reader.metadata_of(job.id, Process)

    def ask(_):
        with api.store.reading() as reader:
            all_asking.wait()
            return reader.cached(job, compute, Process)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(ask, range(4))
    assert first
    assert all(each is first for each in others)


def test_a_change_through_another_server_shows(each_api):
    run, other = Run(each_api, 1), Store(each_api.store.database)
    run.report(1)
    assert 5 not in groups_of(run, other).by_id
    run.metadata = [Group(5, "tp", "0", "nccl")]
    run.report(2)
    assert 5 in groups_of(run, other).by_id


def test_the_hooks_of_a_job_follow_its_processes(api):
    run = Run(api, 1, 2)
    run.report(1)
    assert run.get("hosts")["hooks"] == {"python": 2}
    process = next(each for each in run.hosts[0].introductions() if isinstance(each, Process))
    run.metadata = [replace(process, hook="native")]
    run.report(2)
    assert run.get("hosts")["hooks"] == {"python": 1, "native": 1}
