import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="package")
def pair():
    """Two ranks of their own, since the frameworks keep global state. They find the process group ready."""
    launcher = {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "GROUP_RANK": "0"}
    ranks = Ranks(2, env=launcher | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"})
    yield ranks
    ranks.close()
