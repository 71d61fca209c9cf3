"""One S3 server and one cluster for all of these tests."""

import pytest

from tests.support.cluster import Cluster
from tests.support.s3 import SKIP_REASON, S3Server, is_server_installed


@pytest.fixture(scope="package")
def s3_server():
    if not is_server_installed():
        yield None
        return
    with S3Server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    if s3_server is None:
        pytest.skip(SKIP_REASON)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.proxy.reset()
    yield s3_server
    s3_server.proxy.reset()


@pytest.fixture(scope="package")
def cluster(s3_server):
    with Cluster(2, jobs=True, environment=s3_server and s3_server.environment) as running_cluster:
        yield running_cluster
