"""rankwatch names the rank and the line that hang a distributed training job.

`init`, `step` and `span` never raise into training. Importing this loads nothing else.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would cost every process under `rankwatch run`
if TYPE_CHECKING:
    from rankwatch.client.recorder.markers import Span
    from rankwatch.client.rest.api import Api
    from rankwatch.client.rest.http import RemoteError

__all__ = ["Api", "RemoteError", "__version__", "init", "span", "step"]
__version__ = "0.1.0"


def init(
    server: str | None = None,
    job: str | None = None,
    token: str | None = None,
    hang_after: float | None = None,
) -> None:
    """Watch this process, and those it starts with `multiprocessing`, once they join a job.

    Call it before or after the process group exists. `hang_after` is this job's threshold, in
    seconds. Arguments default to RANKWATCH_SERVER, RANKWATCH_JOB, RANKWATCH_TOKEN and
    RANKWATCH_HANG_AFTER. Under `rankwatch run`, that command's settings stand.
    In a notebook, it shows the job's link and findings below the cell.
    On any problem it prints one warning, and training goes on unobserved.
    """
    from rankwatch.client import activation

    activation.activate(server, job, token, hang_after)


def step() -> None:
    """Mark the start of a training step. Without it, optimizer steps are counted."""
    if not _compiling():
        from rankwatch.client.recorder import markers

        markers.step()


def span(name: str, expect_s: float | None = None) -> Span:
    """Name a stretch of this rank's timeline: `with rankwatch.span("checkpoint"): ...`.

    Other ranks may wait `expect_s` seconds for it before that is a stall.
    """
    from rankwatch.client.recorder import markers

    return markers.Span(None if _compiling() else name, expect_s)


def __getattr__(name: str) -> object:
    """Loads the REST client when it is first named, since `http.client` is slow to import."""
    if name not in ("Api", "RemoteError"):
        raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
    from rankwatch.client.rest import api, http

    return api.Api if name == "Api" else http.RemoteError


def _compiling() -> bool:
    """While torch.compile traces, a mark would break its graph, so none is made."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_compiling())
