import pytest

from tests.simulate.lab import Lab


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)
