"""What saving and loading allocate beyond the dict itself, which is on the host."""

import itertools
import json

import pytest
import torch
from torch import nn

from fused_dist_adam import DistributedFusedAdam

BUCKET = 2**22
NUMEL = 2**22  # 4 buckets of fp32


def peak_bytes(function, trace):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    profile.export_chrome_trace(str(trace))
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    changes = (event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"]))
    return max(itertools.accumulate(changes, initial=0)), result


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16, "with_scaled_states": True}])
def test_saving_and_loading_take_about_a_bucket(ranks, options, tmp_path):
    def script():
        trace = tmp_path / f"{torch.distributed.get_rank()}.json"
        param = nn.Parameter(torch.ones(NUMEL, dtype=torch.bfloat16))
        optimizer = DistributedFusedAdam([param], bucket_cap_mb=BUCKET / 2**20, **options)
        blank, _ = peak_bytes(optimizer.state_dict, trace)
        param.backward(torch.ones_like(param))
        optimizer.step()
        saving, saved = peak_bytes(optimizer.state_dict, trace)
        loading, _ = peak_bytes(lambda: optimizer.load_state_dict(saved), trace)
        return blank, saving - 12 * NUMEL, loading

    for blank, saving, loading in ranks(2).run(script):
        assert blank < 1000
        assert BUCKET <= saving <= 1.3 * BUCKET  # decoding takes about 1 MiB, whatever the bucket
        assert 0 < loading <= BUCKET


def test_a_new_optimizers_state_stays_off_the_device_unless_torch_loads_it():
    saved = DistributedFusedAdam([nn.Parameter(torch.ones(5))]).state_dict()
    assert saved["state"][0]["exp_avg"].to(torch.device("meta")).is_cpu  # Accelerate's call
    param = nn.Parameter(torch.ones(5, device="meta"))
    theirs = torch.optim.AdamW([param])
    theirs.load_state_dict(saved)
    assert theirs.state[param]["exp_avg"].is_meta
