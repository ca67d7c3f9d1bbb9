"""The upload route: files that a job left go in, and a job to browse comes out."""

import asyncio
import logging
import tempfile
import threading
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.endpoint import IMPORT_PATH
from rankwatch.protocol.names import check_job_name
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server.api import schemas
from rankwatch.server.api.errors import documented
from rankwatch.server.api.import_writer import AbandonedError, store_upload
from rankwatch.server.api.queries.jobs import read_health
from rankwatch.server.api.scope import TeamScope
from rankwatch.server.importers import TooLargeError, UnusableError, upload
from rankwatch.server.importers.sources import MAX_UPLOAD_BYTES
from rankwatch.server.store import Store

_FILE = {"type": "string", "format": "binary"}
_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}
        },
        "application/octet-stream": {"schema": _FILE},
    },
}

_log = logging.getLogger("rankwatch")
_readers = asyncio.Semaphore(2)  # each is a process that may need a core and a gigabyte
router = APIRouter()


class ImportedFile(BaseModel):
    path: str
    format: str | None = Field(description="Null if it was skipped.")
    problem: str | None = Field(description="Why it was skipped, or read only in part.")


class Import(schemas.Health):
    files: list[ImportedFile]


@router.post(
    IMPORT_PATH,
    status_code=201,
    tags=["jobs"],
    responses=documented(400, 404, 413, 422, 503),
    openapi_extra={"requestBody": _BODY},
)
async def import_files(
    request: Request,
    team: TeamScope,
    job: Annotated[str | None, Query(description="By default, from the files.")] = None,
    name_hint: Annotated[
        str | None, Query(description="Without `job`, a new job is named after this.")
    ] = None,
) -> Import:
    """Store dumps, logs, traces or recordings as a job, with their verdict.

    A recording of an attempt that this server watched completes that attempt. The body is a form
    of files, whose names may hold folders, or one file such as an archive.
    """
    name, hint = _checked_name("job", job), _checked_name("name_hint", name_hint)
    try:
        with tempfile.TemporaryDirectory(prefix="rankwatch-import-") as scratch:
            folder = Path(scratch)
            await _receive(request, folder / upload.BODY)
            upload.write_request(folder, name, hint, request.headers.get("content-type", ""))
            return await _import_while_connected(request, folder, team or NO_TEAM)
    except TooLargeError as error:
        raise HTTPException(413, str(error)) from None
    except (UnusableError, FormatError) as error:
        raise HTTPException(400, str(error)) from None
    except (ClientDisconnect, AbandonedError):
        raise HTTPException(400, "the upload broke off") from None
    except OSError as error:
        raise HTTPException(503, f"the server cannot hold the upload: {error.strerror}") from None


def _checked_name(parameter: str, name: str | None) -> str | None:
    try:
        return check_job_name(name) if name else None
    except ValueError as error:
        raise HTTPException(422, f"{parameter}: {error}") from None


async def _import_while_connected(request: Request, folder: Path, team: str) -> Import:
    """Read and store an upload. If the client leaves, raise AbandonedError and store nothing."""
    abandoned = threading.Event()
    reading = asyncio.ensure_future(_read_in_subprocess(folder))
    watching = asyncio.ensure_future(_wait_for_disconnect(request, abandoned))
    try:
        await asyncio.wait([reading, watching], return_when=asyncio.FIRST_COMPLETED)
        if abandoned.is_set():
            raise AbandonedError
        reading.result()
        return await run_in_threadpool(_store, request.app.state.store, folder, team, abandoned)
    finally:
        reading.cancel()
        watching.cancel()
        # The reader must be gone before its folder is removed.
        await asyncio.gather(reading, watching, return_exceptions=True)


async def _wait_for_disconnect(request: Request, abandoned: threading.Event) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    abandoned.set()


async def _receive(request: Request, path: Path) -> None:
    too_large = TooLargeError(f"an upload is at most {MAX_UPLOAD_BYTES >> 30} GB; compress it")
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise too_large
    with path.open("wb") as file:
        async for chunk in request.stream():
            await run_in_threadpool(file.write, chunk)
            if file.tell() > MAX_UPLOAD_BYTES:
                raise too_large


async def _read_in_subprocess(folder: Path) -> None:
    async with _readers:
        process = await asyncio.create_subprocess_exec(
            *upload.COMMAND,
            cwd=folder,  # so that no module in the server's own folder is imported
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            _, errors = await process.communicate()
        finally:
            if process.returncode is None:  # the client has left, or the server is stopping
                process.kill()
                await process.wait()
    if process.returncode:
        said = errors.decode(errors="replace").strip()
        _log.error("reading an upload ended with status %s: %s", process.returncode, said)
        reason = said.rpartition("\n")[2] or "it may have run out of memory"
        raise HTTPException(503, f"the server failed to read these files: {reason[:200]}")


def _store(store: Store, folder: Path, team: str, abandoned: threading.Event) -> Import:
    stored = store_upload(store, folder, team, abandoned)
    with store.reading() as reader:
        health = dict(read_health(reader, stored.job))
    health["note"] = f"{stored.note} {health['note']}".strip()
    return Import(**health, files=[ImportedFile(**each) for each in stored.files])
