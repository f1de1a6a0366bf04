import pytest
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is the shared pool of `n` processes."""
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size))
    for pool in pools.values():
        pool.close()
