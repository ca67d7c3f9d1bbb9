"""Records how the script ended: by an exception, by sys.exit, or by running to its end."""

import functools
import multiprocessing
import sys
import threading
import time
import traceback
from dataclasses import replace
from typing import Any, NoReturn

from rankwatch.client.integrations.patching import Function, wrap
from rankwatch.client.recorder.call_sites import CodeOwner
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.safety import guarded
from rankwatch.protocol.metadata import Ending, Error
from rankwatch.protocol.ring import Word


class ExitHooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._earlier_error_id = id(getattr(sys, "last_value", None))
        self._exit_call: tuple[int, Ending] | None = None
        self._child_error: Error | None = None
        self._thread_error: tuple[int, Error] | None = None
        self._reported = False
        original_exit = sys.exit

        # Exit handlers cannot see SystemExit, and mp.spawn turns every exception into one.
        @functools.wraps(original_exit)
        def watched_exit(status: str | int | None = None, /) -> NoReturn:
            self._note_exit_call(status)
            original_exit(status)

        sys.exit = watched_exit
        wrap(threading, "excepthook", self._watch_thread_error)
        if multiprocessing.parent_process() is not None:
            self._watch_child_errors()

    def _watch_thread_error(self, original: Function, failure: Any) -> None:
        self._note_thread_error(failure.exc_value)
        original(failure)

    @guarded
    def _note_thread_error(self, error: BaseException | None) -> None:
        """Keep the error that ends the thread which trains. The process may yet exit with 0."""
        recorder = self._recorder
        trains = recorder.writer.words[Word.STEPPING_THREAD] == threading.get_native_id()
        if trains and isinstance(error, Exception):
            self._thread_error = (recorder.communications, recorder.sites.code_map.describe(error))
            recorder.errors.report_handling(error)

    def _watch_child_errors(self) -> None:
        """Catch a child's error as multiprocessing prints it. From 3.12, finalizers cannot."""
        original_print = traceback.print_exc

        @functools.wraps(original_print)
        def watched_print(*args: Any, **kwargs: Any) -> None:
            if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
                self._note_child_error()
            original_print(*args, **kwargs)

        traceback.print_exc = watched_print

    @guarded
    def _note_child_error(self) -> None:
        if (error := sys.exc_info()[1]) is not None:
            self._child_error = self._recorder.sites.code_map.describe(error)

    @guarded
    def _note_exit_call(self, status: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        sites = self._recorder.sites
        caller = sys._getframe(3)
        code = 0 if status is None else status & 0xFF if isinstance(status, int) else 1
        error = sys.exc_info()[1]
        ending = Ending(
            self._recorder.rank,
            error=sites.code_map.describe(error) if code and isinstance(error, Exception) else None,
            exit_site=sites.text(sites.find(caller))
            if sites.owner(caller) != CodeOwner.INTERNAL
            else "",
            code=code,
        )
        if ending.error or ending.exit_site or self._exit_call is None:
            self._exit_call = (self._recorder.communications, ending)

    def report_function_ending(self, error: BaseException | None) -> Ending:
        """Write the ending of a rank that is a function in a worker, in place of the script's."""
        self._reported = True
        ending = Ending(
            self._recorder.rank,
            script_ended_us=time.monotonic_ns() // 1000,
            error=None if error is None else self._recorder.sites.code_map.describe(error),
            in_worker=True,
        )
        self._recorder.writer.write_metadata(ending)
        return ending

    def report_ending(self) -> None:
        """Write the ending, once. Call it when the main thread has left the script."""
        if self._reported:
            return
        self._reported = True
        recorder = self._recorder
        ending = Ending(recorder.rank)
        if self._exit_call and self._exit_call[0] == recorder.communications:
            ending = self._exit_call[1]  # else the program caught SystemExit and went on
        uncaught = getattr(sys, "last_value", None)
        if id(uncaught) == self._earlier_error_id or hasattr(sys, "ps1"):
            uncaught = sys.exc_info()[1]  # before 3.12, a child's finalizers run inside `finally`
        if self._thread_error and self._thread_error[0] == recorder.communications:
            ending = Ending(recorder.rank, error=self._thread_error[1])  # else training went on
        elif uncaught is not None and not isinstance(uncaught, SystemExit):
            ending = Ending(recorder.rank, error=recorder.sites.code_map.describe(uncaught))
        elif self._child_error:
            ending = Ending(recorder.rank, error=self._child_error)
        recorder.writer.write_metadata(replace(ending, script_ended_us=time.monotonic_ns() // 1000))
