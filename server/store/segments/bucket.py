"""The requests to an S3 bucket, through boto3, with timeouts and with errors fit for a user."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rankwatch.server.store.errors import (
    ObjectMissingError,
    ObjectStoreAwayError,
    ObjectStoreError,
    OpenError,
)

CONNECTIONS = 16
_CONNECT_TIMEOUT_S = 2
_GET_TIMEOUT_S = 2  # of silence, as is the next
_PUT_TIMEOUT_S = 5
_TRIES = 2


class Bucket:
    """The objects under one prefix. Each request raises ObjectStoreError or a subclass."""

    def __init__(self, name: str, prefix: str) -> None:
        self.url = f"s3://{name}/{prefix}".removesuffix("/")
        self.name, self.prefix = name, prefix
        self._folder = f"{prefix}/" if prefix else ""
        try:
            import boto3
            from botocore import exceptions
        except ImportError:
            raise OpenError("--blocks needs boto3: pip install 'rankwatch[s3]'") from None
        self._errors = exceptions
        try:
            session = boto3.Session()
            self._reads = _client(session, _GET_TIMEOUT_S)
            self._writes = _client(session, _PUT_TIMEOUT_S)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise OpenError(f"cannot use {self.url}: {error}") from None

    def put(self, key: str, data: bytes) -> None:
        with self._translating_errors(key):
            self._writes.put_object(Bucket=self.name, Key=self._folder + key, Body=data)

    def get(self, key: str, start: int, end: int) -> bytes:
        """The bytes from `start` to before `end`, or to the object's end."""
        with self._translating_errors(key):
            answer = self._reads.get_object(
                Bucket=self.name, Key=self._folder + key, Range=f"bytes={start}-{end - 1}"
            )
            return bytes(answer["Body"].read())

    def delete(self, key: str) -> None:
        with suppress(ObjectMissingError), self._translating_errors(key):
            self._writes.delete_object(Bucket=self.name, Key=self._folder + key)

    def ping(self) -> None:
        with self._translating_errors(""):
            self._reads.head_bucket(Bucket=self.name)

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    @contextmanager
    def _translating_errors(self, key: str) -> Iterator[None]:
        errors = self._errors
        try:
            yield
        except errors.ClientError as error:
            code, text = (error.response["Error"].get(name, "") for name in ("Code", "Message"))
            if code == "NoSuchKey":
                raise ObjectMissingError(f"the object {self.url}/{key} is missing") from None
            if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise ObjectStoreAwayError(f"{self.url} answers {code}: {text}") from None
            raise ObjectStoreError(f"{self.url} answers {code}: {text}") from None
        except errors.ReadTimeoutError:
            raise ObjectStoreAwayError(f"{self.url} does not answer") from None
        except errors.SSLError as error:
            raise ObjectStoreError(f"{self.url}: TLS failed: {error.kwargs['error']}") from None
        except (errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError):
            raise ObjectStoreAwayError(f"{self.url} cannot be reached") from None
        except errors.NoCredentialsError:
            raise ObjectStoreError(
                f"{self.url} needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            ) from None
        except errors.BotoCoreError as error:
            raise ObjectStoreError(f"{self.url}: {' '.join(str(error).split())}") from None


def _client(session: Any, timeout_s: float) -> Any:
    from botocore.config import Config

    config = Config(
        connect_timeout=_CONNECT_TIMEOUT_S,
        read_timeout=timeout_s,
        retries={"mode": "standard", "total_max_attempts": _TRIES},
        max_pool_connections=2 * CONNECTIONS,
    )
    return session.client("s3", config=config)
