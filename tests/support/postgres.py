"""A real PostgreSQL of the tests' own, on a free loopback port."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tests.support.ports import free_port
from tests.support.programs import skip_or_fail_in_ci
from tests.support.server import wait_until


def find_binaries() -> Path:
    """Skips the test where there is no PostgreSQL, and fails it under CI=true."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        skip_or_fail_in_ci("PostgreSQL is not installed (apt-get install postgresql)")
    return Path(found[-1]).resolve().parent


class Postgres:
    def __init__(self) -> None:
        self._binaries = find_binaries()
        self.password = secrets.token_hex(12)
        # Not under pytest's tmp_path, which the postgres user cannot enter.
        self._folder = Path(tempfile.mkdtemp(prefix="rankwatch-postgres-"))
        self._as: dict[str, Any] = {"cwd": self._folder}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self._folder, "postgres")
            self._as |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        self.port = free_port()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Postgres":
        try:
            password_file = self._folder / "password"
            password_file.write_text(self.password)
            password_file.chmod(0o644)
            options = "-D data -U tester -A scram-sha-256 -E UTF8 --no-locale --no-sync"
            command = [self._binaries / "initdb", *options.split(), "--pwfile", password_file]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        options = f"-D data -h 127.0.0.1 -p {self.port} -F -c shared_buffers=16MB"
        command = [self._binaries / "postgres", *options.split(), "-k", ""]
        log_path = self._folder / "log"
        with log_path.open("wb") as log:
            process = self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        wait_until(lambda: b"ready to accept" in log_path.read_bytes() or process.poll())
        assert process.poll() is None, log_path.read_text()

    def stop(self) -> None:
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)  # ends its sessions, then shuts down
            self._process.wait(60)
            self._process = None

    def url(self, database: str) -> str:
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        """The URL of an empty database."""
        import psycopg

        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
