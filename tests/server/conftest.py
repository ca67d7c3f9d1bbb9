from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from rankwatch.server.store import Store
from tests.support.history import Api
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request: pytest.FixtureRequest, tmp_path: Path) -> str:
    """An empty database of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(location: str) -> Iterator[Store]:
    with closing(Store.open(location)) as opened:
        yield opened


@pytest.fixture
def api(tmp_path: Path) -> Iterator[Api]:
    """For what does not depend on the kind of database."""
    with closing(Store.open(str(tmp_path / "api.db"))) as opened, closing(Api(opened)) as served:
        yield served


@pytest.fixture
def each_api(store: Store) -> Iterator[Api]:
    with closing(Api(store)) as served:
        yield served
