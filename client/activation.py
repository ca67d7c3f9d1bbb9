"""Turns rankwatch on in a process. Nothing is recorded until the process joins a job."""

import atexit
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import replace

from rankwatch.client import integrations, session
from rankwatch.client.recorder import markers
from rankwatch.client.safety import guarded, seconds_of, warn_once
from rankwatch.client.settings import Settings

# Callbacks for communicators that were made before `init()`, and that no hook can find.
on_activation: list[Callable[[], object]] = []


@guarded
def activate(
    server: str | None, job: str | None, token: str | None, hang_after: float | None = None
) -> None:
    under_run = "RANKWATCH_HOME" in os.environ
    given_s = seconds_of("hang_after", hang_after)
    inherited_s = seconds_of("RANKWATCH_HANG_AFTER", os.environ.get("RANKWATCH_HANG_AFTER"))
    hang_after_s = (inherited_s or given_s) if under_run else (given_s or inherited_s)
    if session.current is not None:
        if hang_after_s:
            session.current.set_hang_after(hang_after_s)
        if session.settings is not None:
            _show_in_notebook(session.settings)
        return
    if not sys.platform.startswith("linux"):
        warn_once("platform", "only Linux is supported. Training goes on, unobserved.")
        return
    try:
        given = (None, None, None) if under_run else (server, job, token)
        settings = Settings.resolve(*(None if each is None else str(each) for each in given))
    except ValueError as error:
        warn_once("settings", f"{error}. Training goes on, unobserved.")
        return
    _activate_with(replace(settings, hang_after_s=hang_after_s))
    _show_in_notebook(settings)


def _show_in_notebook(settings: Settings) -> None:
    """Only in the kernel's own process: a forked worker must not use the kernel's sockets."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    is_kernel = hasattr(get_shell(), "kernel") and multiprocessing.parent_process() is None
    if is_kernel and settings.server:
        from rankwatch.client import notebook

        notebook.show(settings)


@guarded
def _activate_with(settings: Settings) -> None:
    if session.current is not None:
        return
    first_call = session.settings is None
    session.settings = settings
    if "RANKWATCH_HOME" not in os.environ or settings.hang_after_s:
        _pass_to_spawned_children(settings)
    if first_call:
        atexit.register(session.close)
        os.register_at_fork(after_in_child=session.forget)
        gc.callbacks.append(markers.on_garbage_collection)
        integrations.install()
    for attach in on_activation:
        attach()


class _Activator:
    """Activates rankwatch in the process that unpickles it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[object, tuple[Settings]]:
        return _activate_with, (self._settings,)


def _pass_to_spawned_children(settings: Settings) -> None:
    # multiprocessing pickles this dictionary into each child, so the environment stays the user's.
    inherited = vars(multiprocessing.current_process()).get("_config", {})
    inherited["rankwatch"] = _Activator(settings)
