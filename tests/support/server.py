"""The real `rankwatch serve`, in a process of its own, on a free loopback port."""

import os
import re
import signal
import ssl
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx

from rankwatch.cli.remote import job_path

Result = TypeVar("Result")
_ADDRESS = re.compile(r"dashboard at (https?://\S+:(\d+))\n")


def wait_until(predicate: Callable[[], Result], timeout_s: float = 60) -> Result:
    """The first true value of `predicate`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := predicate()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{predicate} did not come true in {timeout_s} s")
        time.sleep(0.05)
    return result


def clean_environment(**extra: str) -> dict[str, str]:
    """Ours, without the settings of whoever runs the tests."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("RANKWATCH_")}
    return kept | extra


class ServerProcess:
    """Its database and log lie in `tmp_path`. Requests carry the --token among `flags`."""

    def __init__(self, tmp_path: Path, *flags: str) -> None:
        tmp_path.mkdir(parents=True, exist_ok=True)
        self.db = tmp_path / "rankwatch.db"
        self.url = ""
        self.port = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._flags = [str(flag) for flag in flags]
        self._log_path = tmp_path / "server.log"
        headers = {}
        if "--token" in flags:
            headers["Authorization"] = f"Bearer {flags[flags.index('--token') + 1]}"
        certificate = flags[flags.index("--tls-cert") + 1] if "--tls-cert" in flags else None
        verify = ssl.create_default_context(cafile=certificate) if certificate else True
        self._http = httpx.Client(headers=headers, timeout=60, trust_env=False, verify=verify)

    def __enter__(self) -> "ServerProcess":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._http.close()

    @property
    def log(self) -> str:
        return self._log_path.read_text() if self._log_path.exists() else ""

    def start(self) -> None:
        """Start it, or start it again on the same port and database."""
        earlier = len(self.log)
        command = [sys.executable, "-m", "rankwatch", "serve", "--port", str(self.port)]
        with self._log_path.open("ab") as log:
            process = self.process = subprocess.Popen(
                [*command, "--db", str(self.db), *self._flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=clean_environment(),
            )
        try:
            wait_until(lambda: _ADDRESS.search(self.log, earlier) or process.poll() is not None)
            address = _ADDRESS.search(self.log, earlier)
            assert address, f"the server did not start:\n{self.log}"
            self.url, self.port = address[1], int(address[2])
            self.get("/healthz")
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        if self.process is not None:
            process, self.process = self.process, None
            process.send_signal(how)
            try:
                process.wait(30)
            finally:
                process.kill()

    def request(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        return self._http.request(method, self.url + path, **arguments)

    def get(self, path: str, **params: Any) -> Any:
        given = {name: value for name, value in params.items() if value is not None}
        response = self.request("GET", path, params=given or None)
        response.raise_for_status()
        return response.json()

    def health(self, job: str, **params: Any) -> Any:
        return self.get(job_path(job, "health"), **params)

    def wait_for_health(
        self, job: str, predicate: Callable[[Any], object], timeout_s: float = 60
    ) -> Any:
        """The first health document that satisfies `predicate`. The job need not exist yet."""
        last = None

        def satisfied() -> bool:
            nonlocal last
            response = self.request("GET", job_path(job, "health"))
            last = response.json()
            return response.status_code == 200 and bool(predicate(last))

        try:
            wait_until(satisfied, timeout_s)
        except TimeoutError:
            raise AssertionError(
                f"after {timeout_s} s, the health of {job} is {last}\nserver log:\n{self.log}"
            ) from None
        return last

    def events(self, job: str, **filters: Any) -> list[Any]:
        """Every page."""
        events: list[Any] = []
        cursor = None
        while True:
            page = self.get(job_path(job, "events"), **{"limit": 10_000, **filters}, cursor=cursor)
            events += page["events"]
            if (cursor := page["next_cursor"]) is None:
                return events
