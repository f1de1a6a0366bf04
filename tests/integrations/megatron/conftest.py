import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    """Pools of their own, since running Megatron on the CPU patches torch."""
    pools = {}
    # Megatron decorates small functions with torch.compile, which would take most of the time.
    yield lambda size: pools.setdefault(size, Ranks(size, {"TORCHDYNAMO_DISABLE": "1"}))
    for pool in pools.values():
        pool.close()
