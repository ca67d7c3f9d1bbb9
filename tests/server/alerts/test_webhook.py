"""The webhook, against a receiver on loopback."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from rankwatch.server import clock
from rankwatch.server.alerts.chat import CONVERTERS
from rankwatch.server.alerts.notifier import Notifier
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.metrics import Counters
from rankwatch.server.store import Store, UnavailableError
from rankwatch.server.store.webhook_outbox import claim_message, finish_try
from tests.server.alerts.receiver import CLOSED, OPEN, STALL, after, notifier_of, save
from tests.server.api.test_metrics import scrape
from tests.support.batches import Host, lane, monotonic_us, open_event
from tests.support.server import ServerProcess, wait_until


def test_each_opening_and_closing_is_told_once(store, receiver):
    notifier = notifier_of(store, receiver)
    reworded = replace(OPEN, finding=replace(STALL, summary="Still."))
    for record in (OPEN, OPEN, reworded, CLOSED, CLOSED, OPEN):
        save(store, record)
        notifier.send_due()
    notifier.send_due(after(1000))
    assert receiver.events() == ["opened", "closed", "opened"]
    assert receiver.tries == [("/hook/s3cret?a=1", each["id"]) for each in receiver.taken]
    assert len({each["id"] for each in receiver.taken}) == 3
    opened, closed, _ = receiver.taken
    assert (opened["job"], opened["status"], closed["status"]) == ("a/b", "hung", "healthy")
    assert opened["url"] == "https://ops.example/watch/jobs/a%2Fb?attempt=1&finding=1"
    assert (opened["finding"]["culprits"], opened["finding"]["evidence"]) == ([1], {"n": 3})
    assert (opened["finding"]["open"], closed["finding"]["closed_us"]) == (True, 9)


def test_a_finding_is_told_again_when_it_begins_to_halt_the_job(store, receiver):
    notifier = notifier_of(store, receiver)
    busy = replace(STALL, kind="busy", halts=False)
    works_again = replace(busy, evidence={"has_halted": True})
    for finding in (busy, busy, STALL, works_again, STALL):
        save(store, replace(OPEN, finding=finding))
    save(store, CLOSED)
    notifier.send_due()
    told = [(each["event"], each["finding"]["halts"]) for each in receiver.taken]
    assert told == [("opened", False), ("opened", True), ("closed", True)]


def test_a_kill_is_told_once(store, receiver):
    notifier = notifier_of(store, receiver)
    for evidence in ({}, {"kill": {"ranks": [0]}}, {"kill": {"ranks": [0, 1]}}):
        save(store, replace(OPEN, finding=replace(STALL, evidence=evidence)))
    notifier.send_due()
    assert receiver.events() == ["opened", "killed"]
    for convert in CONVERTERS.values():
        assert "rankwatch has killed the job" in str(convert(receiver.taken[1]))


def test_an_expected_pause_is_told_only_if_it_becomes_a_stall(store, receiver):
    notifier = notifier_of(store, receiver)
    expected = replace(STALL, kind="busy", halts=False, evidence={"expected": True})
    for record in (OPEN, CLOSED, replace(CLOSED, id=2), replace(OPEN, id=3)):
        save(store, replace(record, finding=expected))
    save(store, replace(OPEN, id=3))
    notifier.send_due()
    assert [(each["event"], each["finding"]["id"]) for each in receiver.taken] == [("opened", 3)]


def test_replicas_share_the_messages_and_repeat_none(store, location, receiver):
    notifier_of(store, receiver)
    save(store, *(replace(CLOSED, id=number) for number in range(1, 11)))
    with closing(Store.open(location)) as other, ThreadPoolExecutor(4) as threads:
        replicas = [
            Notifier(each, Counters(), Webhook(receiver.url), "") for each in (store, other) * 2
        ]
        list(threads.map(Notifier.send_due, replicas))
    for number in range(1, 11):
        told = [each["event"] for each in receiver.taken if each["finding"]["id"] == number]
        assert told == ["opened", "closed"]


def test_a_closing_waits_for_its_opening_and_for_retry_after(store, receiver):
    notifier = notifier_of(store, receiver)
    receiver.statuses, receiver.retry_after = [429], "200"
    save(store, CLOSED)
    notifier.send_due()
    notifier.send_due(after(100))
    assert len(receiver.tries) == 1
    notifier.send_due(after(201))
    assert receiver.events() == ["opened", "closed"]
    assert receiver.tries[0] == receiver.tries[1]


@pytest.mark.parametrize(("status", "tries"), [(503, 10), (404, 1), (302, 1), (307, 1)])
def test_retries_are_bounded_and_no_redirect_is_followed(sqlite, receiver, caplog, status, tries):
    notifier = notifier_of(sqlite, receiver)
    receiver.last_status = status
    save(sqlite, OPEN)
    for round_ in range(15):
        notifier.send_due(after(400 * round_))
    assert [path for path, _ in receiver.tries] == ["/hook/s3cret?a=1"] * tries
    assert (notifier.counters.webhook_retried, notifier.counters.webhook_given_up) == (tries - 1, 1)
    assert f"HTTP {status}" in caplog.text
    assert scrape(sqlite, notifier.counters)["rankwatch_incidents_total", "webhook_given_up"] == 1
    assert "s3cret" not in caplog.text


def test_the_message_of_a_replica_that_died_is_taken_over(sqlite, receiver):
    notifier = notifier_of(sqlite, receiver)
    save(sqlite, OPEN)
    assert claim_message(sqlite.database, clock.now_us(), after(600)())
    notifier.send_due()
    assert receiver.events() == []
    notifier.send_due(after(601))
    assert receiver.events() == ["opened"]


def test_a_message_is_not_repeated_for_an_outage_of_the_database(sqlite, receiver, monkeypatch):
    def away(*arguments):
        if not back:
            raise UnavailableError("away")
        finish(*arguments)

    back, finish = False, finish_try
    monkeypatch.setattr("rankwatch.server.alerts.sender.finish_try", away)
    notifier = notifier_of(sqlite, receiver)
    save(sqlite, OPEN)
    with pytest.raises(UnavailableError):
        notifier.send_due()
    back = True
    notifier.send_due(after(1000))
    assert receiver.events() == ["opened"]


def test_a_message_of_days_ago_is_not_sent(sqlite, receiver):
    notifier = notifier_of(sqlite, receiver)
    save(sqlite, OPEN)
    notifier.send_due(after(2 * 86_400))
    assert (receiver.tries, notifier.counters.webhook_given_up) == ([], 1)


def test_in_slack_a_jobs_text_stays_text_and_fits(sqlite, receiver):
    notifier = notifier_of(sqlite, receiver, "<!channel> *a*", "slack")
    finding = replace(STALL, summary="main.py:1 in <module>", advice="a" + "&" * 4000)
    save(sqlite, replace(OPEN, finding=finding))
    notifier.send_due()
    (message,) = receiver.taken
    headline = "🔴 &lt;!channel&gt; *a*: stall. The job is hung."
    assert (message["text"], message["mrkdwn"]) == (
        f"{headline} main.py:1 in &lt;module&gt;",
        False,
    )
    *texts, link = (block["text"] for block in message["blocks"])
    assert [each["type"] for each in texts] == ["plain_text"] * 3
    assert texts[2]["text"] == "a" + "&amp;" * 599 + "…"
    assert link["text"] == (
        "<https://ops.example/watch/jobs/%3C%21channel%3E%20%2Aa%2A?attempt=1&amp;finding=1"
        "|Open in rankwatch>"
    )


def test_two_real_servers_tell_a_stall_once_across_a_crash(tmp_path, postgres, receiver):
    host, since_us = Host("train"), monotonic_us()

    def report(server, *, hung):
        lanes = [lane(0, 1, 0), lane(1, 0, 0)] if hung else [lane(0, 1, 1), lane(1, 1, 1)]
        host.send(server, lanes=lanes, open=[open_event(0, 1, since_us)] * hung)
        return server.request("GET", "/metrics").text.splitlines()

    def is_sent(events, server, *, hung):
        was_taken = receiver.events() == events  # first, so that the scrape is of a later moment
        return "rankwatch_webhook_waiting 0.0" in report(server, hung=hung) and was_taken

    receiver.statuses = [500]
    flags = ("--db", postgres.new_database(), "--hang-after", "0.5", "--webhook", receiver.url)
    with ServerProcess(tmp_path / "a", *flags) as a, ServerProcess(tmp_path / "b", *flags) as b:
        wait_until(lambda: is_sent(["opened"], a, hung=True))
        monitoring, other = (
            (a, b) if "rankwatch_monitor_jobs 1.0" in report(a, hung=True) else (b, a)
        )
        monitoring.stop(signal.SIGKILL)
        wait_until(lambda: "rankwatch_monitor_jobs 1.0" in report(other, hung=True))
        wait_until(lambda: is_sent(["opened", "closed"], other, hung=False))
        (finding,) = other.health("train")["findings"]
    assert receiver.events() == ["opened", "closed"]
    assert receiver.taken[1]["finding"] == finding
    assert (finding["kind"], finding["culprits"]) == ("stall", [1])
    assert "s3cret" not in a.log + b.log


def test_a_message_outlives_its_server_and_is_sent_before_the_next_one_stops(sqlite, receiver):
    notifier_of(sqlite, receiver)
    save(sqlite, OPEN)
    with closing(Store.open(sqlite.database.name)) as restarted:
        notifier = Notifier(restarted, Counters(), Webhook(receiver.url), "")
        notifier.start()
        notifier.stop()
    assert receiver.events() == ["opened"]
