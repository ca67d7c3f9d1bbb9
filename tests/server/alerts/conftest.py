from contextlib import closing

import pytest

from rankwatch.server.store import Store
from tests.server.alerts.receiver import receiving


@pytest.fixture
def receiver():
    with receiving() as running:
        yield running


@pytest.fixture
def sqlite(tmp_path):
    with closing(Store.open(str(tmp_path / "store.db"))) as opened:
        yield opened
