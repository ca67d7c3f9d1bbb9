"""Ports for processes that will listen later."""

import socket


def free_port() -> int:
    """A port that the kernel gives to nobody else for a minute. Bind it with SO_REUSEADDR.

    One that is merely closed can go to the next socket that asks for any port. This one is left
    in TIME_WAIT, because the listening side hangs up first.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
        with socket.create_connection(address):
            probe.accept()[0].close()
    return address[1]
