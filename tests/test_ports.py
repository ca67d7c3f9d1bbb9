"""No other socket takes a port between our choosing it and rank 0 listening on it."""

import socket

from tests.support.ports import free_port


def test_a_free_port_is_kept_for_whoever_asks_for_it_by_number():
    port = free_port()
    for _ in range(50_000):  # the kernel picks among some 7,000
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] != port
    with socket.create_server(("127.0.0.1", port)) as ours:
        assert ours.getsockname()[1] == port
