"""What the wheel and the sdist hold."""

import email
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from tests.packaging.building import build_wheel, run, tracked_files

LINKED_FOLDERS = ("client", "collectives", "frontend", "migrations", "server")


def contents(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_holds_exactly_the_files_of_git(wheel: Path, repository: Path) -> None:
    expected = {}
    for name in tracked_files():
        folder, source = name.partition("/")[0], repository / name
        if folder in LINKED_FOLDERS:
            expected[f"rankwatch/{name}"] = source.read_bytes()
        elif folder == "rankwatch" and not source.is_symlink():
            expected[name] = source.read_bytes()
    packed = {name: data for name, data in contents(wheel).items() if ".dist-info/" not in name}
    assert set(packed) == set(expected)
    assert [name for name in packed if packed[name] != expected[name]] == []


def test_only_rankwatch_is_installed_at_the_top_level(wheel: Path) -> None:
    folders = {name.partition("/")[0] for name in contents(wheel)}
    assert {folder for folder in folders if not folder.endswith(".dist-info")} == {"rankwatch"}


def test_installing_never_brings_torch(wheel: Path) -> None:
    (metadata,) = [data for name, data in contents(wheel).items() if name.endswith("/METADATA")]
    lines = email.message_from_bytes(metadata).get_all("Requires-Dist", [])
    required = {Requirement(line).name.lower() for line in lines}
    assert "fastapi" in required
    assert [name for name in required if "torch" in name] == []


def test_the_sdist_builds_the_same_wheel(sdist: Path, wheel: Path, tmp_path: Path) -> None:
    run("tar", "-xf", sdist, "--strip-components=1", cwd=tmp_path)
    direct, rebuilt = contents(wheel), contents(build_wheel(tmp_path))
    assert set(rebuilt) == set(direct)
    assert [name for name in direct if rebuilt[name] != direct[name]] == []
