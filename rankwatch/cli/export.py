"""`rankwatch export`: a job's events as a file for another tool."""

import argparse
import contextlib
import gzip
import os
import shutil
import sys
from collections.abc import Iterable

from rankwatch.cli import UserError, options
from rankwatch.cli.remote import (
    add_server_options,
    add_team_option,
    job_path,
    not_rankwatch,
    open_response,
    read_chunks,
)

_FORMATS_BY_SUFFIX = {".csv": "csv", ".zip": "dumps"}
_PAUSE_LIMIT_S = 300.0  # the server may scan far before it meets the chosen ranks or seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", type=options.job, metavar="JOB")
    parser.add_argument(
        "--format",
        choices=("perfetto", "csv", "dumps"),
        help="else csv for an --output that ends in .csv or .csv.gz, dumps (stacks and Flight "
        "Recorder dumps) for .zip, and perfetto for any other",
    )
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="instead of standard output; .gz compresses it"
    )
    add_server_options(parser)
    add_team_option(parser)
    parser.add_argument("--attempt", type=int, metavar="N", help="instead of the latest attempt")
    parser.add_argument("--ranks", metavar="RANKS", help="only these, as in 0-3,8")
    parser.add_argument(
        "--last", type=options.seconds, metavar="SECONDS", help="only the end of the job"
    )


def execute(args: argparse.Namespace) -> int:
    output = None if args.output == "-" else args.output
    suffix = os.path.splitext((output or "").removesuffix(".gz"))[1]
    path = job_path(
        args.job,
        "export",
        format=args.format or _FORMATS_BY_SUFFIX.get(suffix, "perfetto"),
        team=args.team,
        attempt=args.attempt,
        ranks=args.ranks,
        last_s=args.last,
    )
    with open_response(args.server, path, args.token, timeout_s=_PAUSE_LIMIT_S) as response:
        if response.getheader("Content-Disposition") is None:
            raise not_rankwatch(args.server)
        chunks = read_chunks(args.server, response)
        try:
            if output is None:
                sys.stdout.buffer.writelines(chunks)
                sys.stdout.buffer.flush()
            else:
                _save(chunks, output)
        except BrokenPipeError:
            raise
        except OSError as error:
            where = "standard output" if output is None else output
            raise UserError(f"cannot write {where}: {error.strerror}") from None
    return 0


def _save(chunks: Iterable[bytes], output: str) -> None:
    """Writes the file atomically, so that a failure leaves the one that was there."""
    if os.path.exists(output) and not os.path.isfile(output):  # a pipe or a device
        return _write(chunks, output, compress=False)
    target = os.path.realpath(output)
    draft = os.path.join(os.path.dirname(target), f".rankwatch-export-{os.urandom(6).hex()}")
    try:
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        _write(chunks, draft, compress=output.endswith(".gz"))
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)  # a file that the user has shared stays shared
        return os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _write(chunks: Iterable[bytes], path: str, *, compress: bool) -> None:
    with open(path, "wb") as file, gzip.GzipFile("", "wb", 3, file) if compress else file as stream:
        stream.writelines(chunks)
