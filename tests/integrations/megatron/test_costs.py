"""Traffic, memory and overlap, beside Megatron's DistributedOptimizer at the same number of shards."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.integrations.megatron.compare import job

pytestmark = pytest.mark.framework


class Operations(TorchDispatchMode):
    """Records collectives as (name, bytes of their tensors), and matrix products between them."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.seen.append((func.__name__, sum(leaf.nbytes for leaf in tree_leaves(args) if torch.is_tensor(leaf))))
        elif func is torch.ops.aten.mm.default:
            self.seen.append(("mm", 0))
        return func(*args, **(kwargs or {}))


def tensor_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def measure(ours, **settings):
    before = tensor_bytes()
    subject = job(ours, {"log_num_zeros_in_grad": False, "initial_loss_scale": 8.0}, hidden=128, **settings)
    subject.train(1)
    with Operations() as operations:
        subject.train(1)
    subject.weights()
    return sum(size for _, size in operations.seen), tensor_bytes() - before


@pytest.mark.parametrize(("dtype", "shards"), [(torch.float32, 4), (torch.bfloat16, 2), (torch.float16, 4)], ids=str)
def test_no_more_traffic_or_memory_than_megatrons_own(ranks, dtype, shards):
    def run():
        return measure(None, dtype=dtype, instances=4 // shards), measure({"distributed_size": shards}, dtype=dtype)

    for (their_traffic, their_memory), (traffic, memory) in ranks(4).run(run):
        assert 10**6 < traffic <= their_traffic
        if dtype == torch.bfloat16:  # 16-bit remainders replace the fp32 copy
            assert memory < 0.95 * their_memory
        assert 10**6 < memory <= their_memory + 8192  # the kernels' tables take about 200 bytes a fragment


@pytest.mark.parametrize("shards", [4, 2])
def test_reductions_overlap_backward_and_gathers_overlap_forward(ranks, shards):
    def run():
        subject = job({"distributed_size": shards}, layers=4)
        subject.train(2)
        with Operations() as passes:
            subject.backward()
        with Operations() as step:
            subject.update()
        return [name for name, _ in passes.seen], step.seen

    for names, step in ranks(4).run(run):
        products = [index for index, name in enumerate(names) if name == "mm"]
        for collective in ("reduce_scatter", "allgather"):
            assert sum(collective in name for name in names[products[0] : products[-1]]) >= 2
        scatters = [index for index, name in enumerate(names) if "reduce_scatter" in name]
        over_replicas = sum("allreduce" in name for name in names[scatters[0] : products[-1]])
        assert (over_replicas >= 2) == (shards == 2)
        assert [size for _, size in step] == [4, 4]  # the norm and the count of zeros
