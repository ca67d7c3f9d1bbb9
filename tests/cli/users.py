"""Acting as a second user, with a uid that has no account and no files."""

import contextlib
import os
import shutil

import pytest

OTHER_UID = 54321
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"),
    reason="needs root and setpriv, to act as a second user",
)
# It may read any file, since the interpreter and the test's folder can be private to root.
AS_OTHER = [
    *("setpriv", f"--reuid={OTHER_UID}", f"--regid={OTHER_UID}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    "--securebits=+no_setuid_fixup",  # or access(2), which Alembic calls, ignores that capability
]


@contextlib.contextmanager
def as_user(uid):
    """Sockets that are made inside the block belong to that user."""
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
