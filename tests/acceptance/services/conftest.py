import pytest

from tests.acceptance.services.rig import Rig


@pytest.fixture
def rig(url, client, spawn, workers, tmp_path):
    yield Rig(url, client, spawn, workers, tmp_path)
    assert client.check() == []
