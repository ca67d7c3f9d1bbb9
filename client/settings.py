"""Resolves a job's name, server and token from arguments and the environment."""

import contextlib
import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rankwatch.client.integrations import INTEGRATIONS
from rankwatch.protocol.endpoint import DEFAULT_SERVER, check_server_url, check_token
from rankwatch.protocol.masking import mask, secrets_in
from rankwatch.protocol.metadata import MAX_SETTING_S
from rankwatch.protocol.names import MAX_JOB_NAME_CHARS, check_job_name, storable
from rankwatch.protocol.teams import NO_TEAM, team_of_token

HOOKS = ("auto", "native", "python")  # the values of RANKWATCH_HOOK
ON_HANG = ("report", "kill")
DEFAULT_KILL_AFTER_S = 60
KILL_VARIABLES = ("RANKWATCH_ON_HANG", "RANKWATCH_KILL_AFTER")
_MADE_UP_RUN_ID = re.compile(r"none|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|")
_LAUNCHERS = tuple(each.launcher for each in INTEGRATIONS if each.launcher)
_MASTER_SETTINGS = "|".join(name for each in INTEGRATIONS for name in each.master if name)
_REPORTED_SETTING = re.compile(
    rf"(TORCH_)?(NCCL|GLOO)_\w+|LOCAL_RANK|CUDA_VISIBLE_DEVICES|{_MASTER_SETTINGS}"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH")
_MAX_REPORTED_SETTINGS = 100


@dataclass(frozen=True, kw_only=True)
class Settings:
    server: str  # empty if it only records
    job: str
    token: str = field(default="", repr=False)
    record: str = ""  # the absolute path of the folder for a recording
    server_uid: int | None = None  # if nobody named the server, the user who must own it
    hang_after_s: float = 0.0  # 0 for the server's
    kill_after_s: float = 0.0  # how long a hang may last; 0 to only report it

    @classmethod
    def resolve(cls, server: str | None, job: str | None, token: str | None) -> "Settings":
        """Fill what is not given from the environment. Raises ValueError for a bad value."""
        environ = os.environ
        script = sys.argv[0] if sys.argv else ""
        if script.endswith("ipykernel_launcher.py") and environ.get("JPY_SESSION_NAME"):
            script = environ["JPY_SESSION_NAME"].removesuffix(".ipynb").replace(" ", "-")
        name = job or environ.get("RANKWATCH_JOB") or default_job_name(environ, [script])
        record = environ.get("RANKWATCH_RECORD", "")
        server = server or environ.get("RANKWATCH_SERVER", "")
        uid, _, own_server = environ.get("RANKWATCH_OWN_SERVER", "").partition(" ")
        server_uid = int(uid) if server and server == own_server else None
        if not (server or record):
            server, server_uid = DEFAULT_SERVER, os.geteuid()
        return cls(
            server=server and check_server_url(server),
            job=check_job_name(str(name)),
            token=check_token(token or environ.get("RANKWATCH_TOKEN", "")),
            record=record and os.path.abspath(record),
            server_uid=server_uid,
            kill_after_s=kill_after_in(environ),
        )

    @property
    def team(self) -> str:
        """The team whose job this is. The user's own server takes any token as its own."""
        return team_of_token(self.token) if self.server_uid is None else NO_TEAM

    def as_environment(self) -> dict[str, str]:
        own_server = "" if self.server_uid is None else f"{self.server_uid} {self.server}"
        return {
            "RANKWATCH_SERVER": self.server,
            "RANKWATCH_OWN_SERVER": own_server,
            "RANKWATCH_JOB": self.job,
            "RANKWATCH_TOKEN": self.token,
            "RANKWATCH_RECORD": self.record,
            "RANKWATCH_HANG_AFTER": str(self.hang_after_s or ""),
            "RANKWATCH_ON_HANG": "kill" if self.kill_after_s else "report",
            "RANKWATCH_KILL_AFTER": str(self.kill_after_s or ""),
        }


def kill_after_in(environ: Mapping[str, str]) -> float:
    """The seconds after which a hung job is killed, or 0. Raises ValueError for a bad value."""
    on_hang, after = (environ.get(name) for name in KILL_VARIABLES)
    if on_hang and on_hang not in ON_HANG:
        raise ValueError(f"RANKWATCH_ON_HANG must be {' or '.join(ON_HANG)}")
    if on_hang != "kill":
        return 0.0
    with contextlib.suppress(ValueError):
        if 0 < (after_s := float(after or DEFAULT_KILL_AFTER_S)) <= MAX_SETTING_S:
            return after_s
    raise ValueError("RANKWATCH_KILL_AFTER is not a number of seconds above 0")


def default_job_name(environ: Mapping[str, str], command: Sequence[str]) -> str:
    """Slurm's name and id, else the id that the user gave torchrun, else the script's name."""
    run_id = _option(command, "--rdzv-id", "--rdzv_id") or environ.get("TORCHELASTIC_RUN_ID", "")
    if "SLURM_JOB_ID" in environ:
        slurm_name = os.path.basename(environ.get("SLURM_JOB_NAME", "")) or "slurm"
        name = f"{slurm_name}-{environ['SLURM_JOB_ID']}"
    elif not _MADE_UP_RUN_ID.fullmatch(run_id):
        name = run_id
    else:
        name = _script_name(command)
    name = "".join(character for character in name if character.isprintable())
    return name[-MAX_JOB_NAME_CHARS:].strip(".-") or "job"


def _option(command: Sequence[str], *flags: str) -> str:
    for word, following in zip(command, [*command[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in flags:
            return value if equals else following
    return ""


def _script_name(command: Sequence[str]) -> str:
    words = [word for argument in command for word in argument.split()]  # sees into `sh -c`
    for word, previous in zip(words, ["", *words], strict=False):
        if previous == "-m" and not word.startswith(_LAUNCHERS):
            return word
        if word.endswith((".py", ".sh")):
            folder, file = os.path.split(word)
            return os.path.basename(folder) if file == "__main__.py" else file[:-3]
    return os.path.basename(words[0]) if words else ""


def host_name() -> str:
    """The name under which this host reports. A pod's own name does not tell its node."""
    return storable(os.environ.get("RANKWATCH_NODE_NAME") or socket.gethostname(), 200)


def reported_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that explain a failed connection, without any that may hold a secret."""
    names = sorted(
        name for name in environ if _REPORTED_SETTING.fullmatch(name) and not _SECRET.search(name)
    )
    secrets = secrets_in(environ)
    return {
        name: storable(mask(environ[name], secrets), 200) for name in names[:_MAX_REPORTED_SETTINGS]
    }
