"""A real MinIO of the tests' own, on a free loopback port."""

import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import pytest

from tests.support.paths import ROOT
from tests.support.ports import free_port
from tests.support.server import wait_until


def find_minio() -> str:
    """Skips the test where there is no MinIO. Debian has none, so CI may lack it too."""
    found = shutil.which("minio", path=f"{ROOT / '.minio/bin'}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        pytest.skip("MinIO is not installed (.ci/install-minio, which needs micromamba)")
    return found


class Minio:
    def __init__(self, folder: Path) -> None:
        self._program = find_minio()
        self._folder = folder
        self._port, self._console_port = free_port(), free_port()
        self._process: subprocess.Popen[bytes] | None = None
        self.endpoint = f"http://127.0.0.1:{self._port}"
        # With these, boto3 reads no file of the user's, and asks no other host for anything.
        self.environment = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(12),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self) -> "Minio":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        addresses = ["--address", f"127.0.0.1:{self._port}"]
        addresses += ["--console-address", f"127.0.0.1:{self._console_port}"]
        environment = {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",  # or it would ask its maker for a newer version
            "MINIO_BROWSER": "off",
        }
        log_path = self._folder / "log"
        with log_path.open("wb") as log:
            command = [self._program, "server", "--quiet", *addresses, self._folder / "data"]
            process = self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment
            )
        try:
            wait_until(lambda: process.poll() is not None or self._is_ready())
            assert process.poll() is None, log_path.read_text()
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    @contextmanager
    def killed(self) -> Iterator[None]:
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """The kernel still accepts its connections, and nothing answers."""
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _is_ready(self) -> bool:
        try:
            return httpx.get(f"{self.endpoint}/minio/health/cluster", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def aim_boto3(self, patch: pytest.MonkeyPatch) -> None:
        """Make this process, and those that it starts, use this MinIO and nothing else."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in self.environment.items():
            patch.setenv(name, value)


class TestBucket:
    """A new bucket, as another program sees it. Call `Minio.aim_boto3` first."""

    __test__ = False

    def __init__(self, minio: Minio) -> None:
        import boto3

        self.name = f"test-{secrets.token_hex(6)}"
        self.client: Any = boto3.Session().client("s3", endpoint_url=minio.endpoint)
        self.client.create_bucket(Bucket=self.name)

    def sizes(self, prefix: str = "") -> dict[str, int]:
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}
