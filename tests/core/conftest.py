import pytest


@pytest.fixture(params=["sharded", "full"])
def mode(request):
    return request.param


@pytest.fixture
def check(ranks):
    """Compare a script with the reference, on real ranks."""
    from tests.core.harness import compare

    def run(script, world=2, env=None, **options):
        ranks(world).run(lambda: compare(script, **options) and None, env=env)

    return run
