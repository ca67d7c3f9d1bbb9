"""Tells the agent which GPU a rank uses, so that it watches that GPU's health and no other's."""

import contextlib
from dataclasses import asdict

from rankwatch.client.cuda.driver import CudaError, Driver
from rankwatch.client.recorder.recorder import Recorder


def note_gpu(driver: Driver, recorder: Recorder, ordinal: int) -> None:
    with contextlib.suppress(AttributeError, CudaError, OSError):  # the GPU then goes unwatched
        recorder.writer.append_note("gpu", asdict(driver.identify(ordinal)))
