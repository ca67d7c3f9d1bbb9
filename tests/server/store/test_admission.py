import random

from rankwatch.protocol.names import format_ranks
from rankwatch.server.store.admission import expand_runs
from tests.server.store.test_concurrent_writers import received
from tests.support.batches import Host, deliver


def test_joined_texts_of_ranks_expand_to_the_ranks_that_they_were_made_from():
    chance = random.Random(5)
    for _ in range(200):
        hosts = [
            sorted(chance.sample(range(20), chance.randint(1, 12)))
            if chance.random() < 0.5
            else range(chance.randrange(131_000), 131_072, chance.choice([1009, 16_384]))
            for _ in range(chance.randint(1, 4))
        ]
        text = ",".join(map(format_ranks, hosts))
        assert expand_runs(text).tolist() == [rank for ranks in hosts for rank in ranks]


def test_a_restart_within_one_transaction_opens_another_attempt(store):
    even, odd, again = (Host("j", range(first, 8, 2), 8) for first in (0, 1, 1))
    deliver(store, even.batch())
    batches = received(odd.batch(), again.batch(), even.batch(), Host("j", [0], 8).batch())
    assert [each.attempt for each in store.ingest(batches)] == [1, 2, 1, 2]
