"""What this server has done since it started. Each number is written by one thread."""

from dataclasses import dataclass, field
from typing import Any

from rankwatch.server.incidents import IncidentLog


def _counter(name: str, meaning: str) -> Any:
    """A count that /metrics serves as `rankwatch_<name>_total`."""
    return field(default=0, metadata={"name": f"rankwatch_{name}", "documentation": meaning})


@dataclass
class Counters:
    batches: int = _counter("ingest_batches", "Batches stored.")
    batch_bytes: int = _counter("ingest_bytes", "Bytes of the batches stored.")
    events: int = _counter("ingest_events", "Events stored.")  # a repeated block counts once
    repeated_blocks: int = _counter("ingest_repeated_blocks", "Blocks that came again.")
    analysed_events: int = _counter("monitor_events", "Events analysed.")  # also those read again
    rollup_events: int = _counter("rollup_events", "Events added to rollups.")
    monitor_cpu_s: float = _counter("monitor_cpu_seconds", "CPU time of the thread that judges.")
    matching_cpu_s: float = _counter("matching_cpu_seconds", "The part of it spent on summaries.")
    states_cpu_s: float = _counter("states_cpu_seconds", "The part spent on hosts' states.")
    verdicts_cpu_s: float = _counter("verdicts_cpu_seconds", "The part on large jobs' verdicts.")
    verdicts: int = _counter("verdicts", "Verdicts on large jobs.")
    shards_cpu_s: float = _counter("shards_cpu_seconds", "CPU time of huge jobs' matching threads.")
    rollups_cpu_s: float = _counter("rollups_cpu_seconds", "CPU time of large jobs' rollups.")
    monitor_failures: int = _counter("monitor_failures", "Times that judging a job failed.")
    retention_failures: int = _counter("retention_failures", "Times that removing data failed.")
    object_failures: int = _counter("object_failures", "Times that moving events failed.")
    attempts_over_max_size: int = _counter("retention_deleted_attempts", "Deleted for --max-size.")
    webhook_sent: int = _counter("webhook_sent", "Messages that the webhook took.")
    webhook_retried: int = _counter("webhook_retried", "Tries that failed and were put off.")
    webhook_given_up: int = _counter("webhook_given_up", "Messages that were never taken.")
    replaced_processes: int = _counter("replaced_processes", "Died or froze, with --workers.")
    queued_bytes: int = 0  # of the batches that wait for the database now
    monitored_jobs: int = 0
    monitor_round_s: float = 0.0  # how long the last round took
    monitor_round_ended_s: float = 0.0  # monotonic, of the last that reached the database
    incidents: IncidentLog = field(default_factory=IncidentLog)  # any thread may add to it
    # These are set only in the total of several processes.
    processes_down: int = 0
    ended_cpu_s: float = 0.0  # of those that were replaced
    pids: list[int] = field(default_factory=list)

    def total(self) -> "Counters":
        """The counters of all of this server's processes together, for reading."""
        return self
