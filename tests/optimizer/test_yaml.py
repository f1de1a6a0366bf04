"""Values as a configuration file gives them train as their clean forms do."""

import numpy as np
import pytest
import torch

from fused_dist_adam import AdamW
from tests.checkpoint.harness import Odd as Model
from tests.checkpoint.harness import assert_identical, snapshot, train

CLEAN = (
    {
        "lr": 3e-4,
        "betas": (0.8, 0.9),
        "dtype": torch.bfloat16,
        "grad_sync_dtype": torch.bfloat16,
        "bucket_cap_mb": 1e-3,
    },
    {"eps": 1e-2, "betas": [0.5, 0.6]},
    {"weight_decay": 1e-1},
    {"dtype": torch.float32, "param_sync_dtype": torch.float16},
)
TEXT = (
    {"lr": "3e-4", "betas": "(0.8, 0.9)", "dtype": "bfloat16", "grad_sync_dtype": "torch.bfloat16"}
    | {"bucket_cap_mb": "1e-3", "checkpoint_timeout": 600, "pipeline_size": "2"},
    {"eps": "1e-2", "betas": ["5e-1", 0.6]},
    {"weight_decay": "1e-1"},
    {"dtype": "FP32", "param_sync_dtype": "half"},
)


def run(options, group, added, dtypes):
    model = Model()
    first, second, *rest = model.parameters()
    optimizer = AdamW([{"params": rest}, {"params": [first], **group}], **options)
    optimizer.add_param_group({"params": [second], **added})
    optimizer.init_params(first, **dtypes)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(2):
        train(model, optimizer, [step])
        scheduler.step()
    return snapshot(model, optimizer), optimizer.defaults


def test_text_for_numbers_and_dtypes(ranks):
    ranks(2).run(lambda: assert_identical(run(*TEXT), run(*CLEAN)))


def test_numpys_integers_and_a_tensor_of_betas(ranks):
    def script():
        clean = {"distributed_size": 1, "checkpoint_timeout": 60, "betas": (0.5, 0.75)}
        given = {
            "distributed_size": np.int64(1),
            "checkpoint_timeout": np.int64(60),
            "betas": torch.tensor([0.5, 0.75]),
        }
        assert_identical(*(run(options, {}, {}, {})[0]["model"] for options in (given, clean)))

    ranks(2).run(script)


@pytest.mark.filterwarnings("ignore:offload_state=True saves no memory")
@pytest.mark.parametrize("cap", [1e308, 10**400, 1e-308], ids=["1e308", "10**400", "1e-308"])
@pytest.mark.slow
def test_any_positive_bucket_size_trains(ranks, cap):
    def script():
        assert_identical(run({"bucket_cap_mb": cap, "offload_state": True}, {}, {}, {}), run({}, {}, {}, {}))

    ranks(2).run(script)
