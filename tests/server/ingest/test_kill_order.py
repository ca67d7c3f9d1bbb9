"""A kill order reaches an agent through the database, and only while it holds."""

import json
from contextlib import closing

import pytest
from starlette.responses import JSONResponse

from rankwatch.protocol.kill_order import KillOrder
from rankwatch.server import clock
from rankwatch.server.analysis import Verdict
from rankwatch.server.ingest.kill_order import with_kill_order
from rankwatch.server.store import Store
from tests.support.batches import Host, deliver, monotonic_us


def order_for(store, host):
    answer = with_kill_order(JSONResponse({}), deliver(store, host.batch()))
    return json.loads(answer.body).get("kill_order")


def save_order(store, job_id, lifetime_s):
    order = KillOrder(7, "kill", "stall", clock.now_us() + round(lifetime_s * 1e6))
    store.save_verdict(job_id, Verdict(status="hung", records=[], kill_order=order), 0)


def test_another_replica_gives_it_to_that_attempt_alone(store, location):
    hung, restarted = Host("j"), Host("j")
    job_id = deliver(store, hung.batch()).job_id
    save_order(store, job_id, 10)
    with closing(Store.open(location)) as replica:
        order = order_for(replica, hung)
        assert (order["id"], order["step"]) == (7, "kill")
        assert 0 < order["expires_us"] - monotonic_us() <= 10_000_000  # on the host's clock
        assert order_for(replica, restarted) is None
        store.save_verdict(job_id, Verdict(status="healthy", records=[]), 0)
        assert order_for(replica, hung) is None


@pytest.mark.parametrize(
    "lifetime_s", [-1, 3600], ids=["no monitor renews it", "the clock was set"]
)
def test_an_order_that_is_out_of_date_is_not_given(store, lifetime_s):
    host = Host("j")
    save_order(store, deliver(store, host.batch()).job_id, lifetime_s)
    assert order_for(store, host) is None
