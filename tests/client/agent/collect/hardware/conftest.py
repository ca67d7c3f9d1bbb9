import pytest

from tests.rig.health import GpuFigures


@pytest.fixture
def figures(tmp_path, monkeypatch):
    """Puts the NVML process, with the real nvidia-ml-py, on the rig's model."""
    made = GpuFigures(tmp_path / "nvml")
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    return made
