from contextlib import closing

import pytest

from rankwatch.server.store import Store
from tests.support.history import Api
from tests.support.minio import Minio, TestBucket


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def bucket(minio, monkeypatch):
    minio.aim_boto3(monkeypatch)
    return TestBucket(minio)


@pytest.fixture
def postgres_api(postgres):
    with closing(Store.open(postgres.new_database())) as store, closing(Api(store)) as api:
        yield api
