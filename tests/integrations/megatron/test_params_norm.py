"""What `--log-params-norm` is given. `pretrain.py` runs Megatron's own function, which 0.16 does not ship."""

import pytest
import torch
import torch.distributed as dist

from tests.integrations.megatron.compare import job

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("distributed_size", [1, 2])
def test_every_weight_counts_once_through_one_number_a_parameter(ranks, distributed_size):
    def script():
        subject = job({"distributed_size": distributed_size}, dtype=torch.bfloat16)
        from fused_dist_adam.integrations.megatron.params_norm import without_fp32_copy

        subject.train(1)
        params = [param for chunk in subject.chunks for param in chunk.parameters()]

        @without_fp32_copy
        def params_norm(model):
            assert all(param.main_param_sharded for param in params)
            total = torch.cat(
                [param.main_param for param in params if param.main_param is not None] or [torch.zeros(1)]
            )
            assert len(total) <= len(params)
            dist.all_reduce(total := total.square().sum())
            return total.item() ** 0.5

        norm = params_norm(subject.chunks)
        expected = torch.cat([weight.double().flatten() for weight in subject.weights().values()]).norm()
        assert norm == pytest.approx(expected.item(), rel=1e-5)
        assert not any(hasattr(param, "main_param") for param in params)

    ranks(2).run(script)
