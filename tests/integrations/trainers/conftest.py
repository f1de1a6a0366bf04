import pytest

from tests.integrations.trainers.harness import new_ranks


@pytest.fixture(scope="package")
def pair():
    ranks = new_ranks(2)
    yield ranks
    ranks.close()
