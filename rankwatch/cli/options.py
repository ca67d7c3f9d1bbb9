"""Flags that have a twin in the environment, and the kinds of value that they take."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

from rankwatch.cli import UserError
from rankwatch.protocol.metadata import MAX_SETTING_S
from rankwatch.protocol.names import check_job_name
from rankwatch.protocol.teams import check_team_name

_MAX_DAYS = 36_500
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MGT])(I?)B?")
_SWITCH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class _FromEnvironment(str):
    """A default's text. argparse converts it like a flag's, and only if the flag is absent."""


class Unconverted(str):
    """A default that reaches the command as it is."""


def add_setting(
    parser: argparse.ArgumentParser,
    flag: str,
    *,
    type: Callable[[str], Any] = str,
    default: Any = None,
    help: str,
    metavar: str | None = None,
) -> None:
    """Add `--some-flag`, which falls back on RANKWATCH_SOME_FLAG and then on `default`.

    `type` raises ValueError with a message for the user. The value is never echoed from here,
    since it may be a secret.
    """
    variable = _variable_of(flag)

    def convert(text: str) -> Any:
        if text is default and (not text or isinstance(text, Unconverted)):
            return text
        try:
            return type(str(text))
        except (ValueError, argparse.ArgumentTypeError) as error:
            source = variable if isinstance(text, _FromEnvironment) else flag
            raise UserError(f"{source}: {error}") from None

    inherited = os.environ.get(variable, "")
    if flag == "--port" and inherited.startswith("tcp://"):
        inherited = ""  # Kubernetes sets this in every pod, for a Service named rankwatch
    shown = "" if default in (None, "") else f"default {default}; ".replace("%", "%%")
    parser.add_argument(
        flag,
        type=convert,
        default=_FromEnvironment(inherited) if inherited else default,
        metavar=metavar,
        help=f"{help} ({shown}${variable})",
    )


def add_switch(parser: argparse.ArgumentParser, flag: str, *, help: str) -> None:
    """Add a flag that takes no value. Its twin in the environment is set to 1 or 0."""
    variable = _variable_of(flag)
    word = (os.environ.get(variable) or "0").lower()
    if word not in _SWITCH_WORDS:
        raise UserError(f"{variable}: must be 1 or 0")
    parser.add_argument(
        flag, action="store_true", default=_SWITCH_WORDS[word], help=f"{help} (${variable}=1)"
    )


def _positive(text: str, most: float, problem: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) <= most:
            return value
    raise ValueError(problem)


def seconds(text: str) -> float:
    problem = f"{text!r} is not a number of seconds above 0 and up to {MAX_SETTING_S}"
    return _positive(text, MAX_SETTING_S, problem)


def days(text: str) -> float | None:
    problem = f"{text!r} is not a number of days above 0, or the word unlimited"
    return None if text == "unlimited" else _positive(text.removesuffix("d"), _MAX_DAYS, problem)


def size(text: str) -> int | None:
    """Parses a size into bytes. The unit is required: a bare 20 could empty a database."""
    if text == "unlimited":
        return None
    if not (match := _SIZE.fullmatch(text.upper())) or float(match[1]) < 0.001:
        raise ValueError(f"{text!r} is not a size such as 500MB or 20GB, or the word unlimited")
    unit_bytes: int = (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2]))
    return round(float(match[1]) * unit_bytes)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def ranks(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("expected a number of ranks")
    return int(text)


def one_of(*words: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in words:
            raise ValueError(f"must be {' or '.join(words)}")
        return text

    return check


def job(text: str) -> str:
    """Checks a job's name. It raises UserError, because argparse would reword a ValueError."""
    try:
        return check_job_name(text)
    except ValueError as error:
        raise UserError(str(error)) from None


def team(text: str) -> str:
    try:
        return check_team_name(text)
    except ValueError as error:
        raise UserError(str(error)) from None


def _variable_of(flag: str) -> str:
    return "RANKWATCH_" + flag.lstrip("-").replace("-", "_").upper()
