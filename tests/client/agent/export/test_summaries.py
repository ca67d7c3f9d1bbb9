"""Real agents summarize their blocks for a real server that asks them to."""

import pytest

from rankwatch.client.agent.export import http
from rankwatch.client.agent.export.sender import DeliveryError
from rankwatch.client.settings import Settings
from rankwatch.protocol import summary
from rankwatch.protocol.batch import split_batch
from tests.client.programs import run_watched
from tests.support.batches import Host, event
from tests.support.jobs import forked, watched
from tests.support.server import ServerProcess, wait_until

SCRIPT = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(150):
    time.sleep(0.02 * (dist.get_rank() == 2))
    is_wrong = (step, dist.get_rank()) == (140, 1)
    dist.all_reduce(torch.zeros(8, dtype=torch.int32 if is_wrong else torch.float32))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("server"), "--summarize-above", "1") as server:
        yield server


def test_a_real_job_gets_its_findings_and_totals(server, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run_watched(
        server, "summarized", tmp_path, watched(server.url, "summarized", forked(3, script))
    )

    def get(part):
        return server.request("GET", f"/api/v1/jobs/summarized/{part}").json()

    wait_until(
        lambda: get("health")["status"] == "finished" and get("performance")["operations"] == 450
    )
    named = {(each["kind"], *each["culprits"]) for each in get("health")["findings"]}
    assert named - {("straggler", 2)} == {("mismatch", 1)}
    late_calls = get("performance")["ranks"]["late_calls"]
    assert late_calls[2] > 2 * max(late_calls[:2])
    assert get("health")["incidents"] == {}


def test_summaries_follow_the_first_answer_and_end_with_a_refusal(server, tmp_path, monkeypatch):
    destination, host = (
        http.HttpDestination(Settings(server=server.url, job="j"), str(tmp_path)),
        Host(),
    )
    has_summary, encode = [], http.encode_batch

    def noting(batch):
        has_summary.append(any(data.startswith(summary.MAGIC) for _, data in batch.blocks))
        body = encode(batch)
        assert len(split_batch(body)[2]) == 1 + has_summary[-1]
        return body[:-1] if len(has_summary) == 3 else body

    monkeypatch.setattr(http, "encode_batch", noting)
    batches = [host.batch([event(0, seq), event(1, seq)]) for seq in range(1, 5)]
    for batch in batches[:2]:
        destination.post(batch, 0)
    with pytest.raises(DeliveryError, match="400"):
        destination.post(batches[2], 0)
    for batch in batches[2:]:
        destination.post(batch, 0)
    destination._connection.close()
    assert has_summary == [False, True, True, False, False]
    assert len(server.request("GET", f"/api/v1/jobs/{host.job}/events").json()["events"]) == 8
