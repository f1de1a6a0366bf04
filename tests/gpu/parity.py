"""Checks that need real peers: our gradients against DDP's, and replicas whose ranks use different layers."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

from .training import MAX_NORM, Run


def _against_ddp(device, backend, dtype, micro_batches):
    """All but the last micro-batch of a step run under `no_sync`. The weights are also checked against AdamW."""
    twin = nn.parallel.DistributedDataParallel(Run.new_model(device, dtype))
    run = Run(device, backend, dtype)
    for step in range(3):
        indices = range(step * micro_batches, (step + 1) * micro_batches)
        twin.module.load_state_dict(run.model.state_dict())
        twin.zero_grad()
        run.follow(*indices)
        for model, no_sync in ((twin, twin.no_sync), (run.model, run.optimizer.no_sync)):
            for index in indices:
                with contextlib.nullcontext() if index == indices[-1] else no_sync():
                    run.loss(model, run.batch(index)).backward()
            torch.get_device_module(device).synchronize()  # NCCL may deadlock if two communicators run at once
        for ours, theirs in zip(run.model.parameters(), twin.parameters(), strict=True):
            # DDP rounds to the weights' type at every addition, so it is the less exact of the two.
            allowed = max(1e-5, 2 * torch.finfo(dtype).eps) * theirs.grad.abs().max().item()
            torch.testing.assert_close(run.optimizer.full_grad(ours).float(), theirs.grad.float(), rtol=0, atol=allowed)
        nn.utils.clip_grad_norm_(run.model.parameters(), MAX_NORM)
        run.optimizer.step()
        run.optimizer.zero_grad()
        run.compare()


def fp32_against_ddp(device, backend):
    _against_ddp(device, backend, torch.float32, micro_batches=1)


def bf16_against_ddp(device, backend):
    _against_ddp(device, backend, torch.bfloat16, micro_batches=1)


def bf16_with_no_sync_against_ddp(device, backend):
    _against_ddp(device, backend, torch.bfloat16, micro_batches=3)


class _SkippingRun(Run):
    def layers_used(self, model, index, rank):
        """In each step, three of the four ranks skip a different one of the three layers."""
        skipped = (index + rank) % 4
        return nn.Sequential(*(layer for position, layer in enumerate(model) if position // 2 != skipped))


def replicas_skip_different_layers(device, backend):
    """NCCL may deadlock if that makes the ranks start the shard and replica groups' collectives in different orders."""
    run = _SkippingRun(device, backend, distributed_size=2)
    for index in range(8):
        run.train([index], run.layers_used(run.model, index, dist.get_rank()))


WITH_DDP = [fp32_against_ddp, bf16_against_ddp, bf16_with_no_sync_against_ddp]
WITH_REPLICAS = [replicas_skip_different_layers]
