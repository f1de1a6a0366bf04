import multiprocessing

import pytest

from tests.ranks import Ranks

ENVIRONMENT = {"WANDB_MODE": "disabled", "MASTER_ADDR": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}


@pytest.fixture(scope="package")
def ranks():
    """Four ranks, which fork from one process that has imported NeMo."""
    multiprocessing.set_forkserver_preload(["torch", "pytest", "cloudpickle", "tests.integrations.nemo.model"])
    pool = Ranks(4, ENVIRONMENT)
    yield pool
    pool.close()
