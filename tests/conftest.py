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


@pytest.fixture(params=["sharded", "full"])
def mode(request):
    return request.param


@pytest.fixture
def check(ranks):
    """Compare a script with the reference, on real ranks."""
    from tests.harness import compare

    def run(script, world=2, env=None, **options):
        ranks(world).run(lambda: compare(script, **options) and None, env=env)

    return run
