"""What one check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warn", "fail", "skip"]  # with "warn" a job is watched, but less well
    detail: str
    advice: str = ""
