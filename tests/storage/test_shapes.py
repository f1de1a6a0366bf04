import gc
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fused_dist_adam
from fused_dist_adam.plan.layout import ALIGNMENT, Item, boxes, plan_buckets
from tests.harness import HYPER, Net, batch, compare, new_model, rank, train

sizes = st.one_of(st.integers(0, 300), st.integers(0, 10**6), st.sampled_from([2**31 + 7, 2**32 + 1]))


@given(st.lists(st.tuples(sizes, st.integers(0, 2)), max_size=12), st.sampled_from([1, 2, 3, 7, 768]), st.data())
@pytest.mark.slow
def test_each_element_has_exactly_one_owner(params, shards, data):
    total = sum(numel for numel, _ in params)
    capacity = data.draw(st.integers(max(1, total // 16), max(1, 2 * total)))
    buckets = plan_buckets([Item(row, numel, key, capacity) for row, (numel, key) in enumerate(params)], shards)
    assert sorted(member.row for bucket in buckets for member in bucket.members) == list(range(len(params)))
    for bucket in buckets:
        assert len({params[member.row][1] for member in bucket.members}) == 1
        end = 0
        for member in bucket.members:
            assert member.offset >= end and member.offset % ALIGNMENT == 0
            end = member.offset + member.numel
            parts = [(part, owner) for owner in range(shards) for part in bucket.fragments(member, owner)]
            covered = 0
            for part, owner in sorted(parts):
                assert part.start == covered
                within = part.offset - part.message * bucket.shard_numel
                assert 0 <= within <= bucket.shard_numel - part.numel
                assert member.offset + part.start == (part.message * shards + owner) * bucket.shard_numel + within
                covered = part.stop
            assert covered == member.numel == params[member.row][0]
        assert end <= bucket.numel


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_cover_a_flat_range_in_order(shape, data):
    numel = math.prod(shape)
    start = data.draw(st.integers(0, numel))
    stop = data.draw(st.integers(start, numel))
    grid, found = torch.arange(numel).view(shape), boxes(shape, start, stop)
    parts = [grid[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in found]
    assert [index for part in parts for index in part.flatten().tolist()] == list(range(start, stop))
    assert len(found) <= max(1, 2 * len(shape) - 1)


def with_tensors(make):
    return lambda: nn.ParameterList(make())


def train_tensors(run):
    def loss(run, step):
        generator = torch.Generator().manual_seed(10 * step + rank())
        return sum((p.float() * torch.randn(p.shape, generator=generator)).sin().sum() for p in run.model)

    return train(run, loss=loss)


@pytest.mark.parametrize("ranks_in_job", [1, 3])
@pytest.mark.slow
def test_empty_and_scalar_tensors_anywhere_in_a_list(check, mode, ranks_in_job):
    for first in range(3):  # between them, every place holds each kind
        shapes = [[(0, 4), (), (index + 1,)][(index + first) % 3] for index in range(100)]
        make = with_tensors(lambda shapes=shapes: [torch.randn(shape) for shape in shapes])
        check(train_tensors, world=ranks_in_job, make=make, grad_mode=mode)


@pytest.mark.parametrize("size", [2, 4])
def test_three_elements_on_four_ranks(check, mode, size):
    check(train_tensors, world=4, make=with_tensors(lambda: [torch.randn(3)]), distributed_size=size, grad_mode=mode)


@pytest.mark.parametrize("ranks_in_job", [1, 3])
def test_strided_weights_match_by_logical_index(ranks, mode, ranks_in_job):
    def make():
        return [torch.randn(6, 5, 4, 3).to(memory_format=torch.channels_last), torch.randn(31, 17).t()]

    def assigning(run):
        train_tensors(run)
        for param in run.model:
            param.grad = torch.arange(float(param.numel())).view(param.shape) * (rank() + 1)
        run.grad_sync()
        run.optimizer.step()

    def script():
        model = compare(assigning, make=with_tensors(make), grad_mode=mode).model
        assert [p.stride() for p in model] == [tensor.stride() for tensor in make()]

    ranks(ranks_in_job).run(script)


@pytest.mark.parametrize("view", [slice(1, 70), slice(3, 90, 2)], ids=["misaligned", "with gaps"])
def test_a_view_is_updated_in_place_in_one_process(view):
    results = []
    for kind in (torch.optim.AdamW, fused_dist_adam.AdamW):
        storage = torch.linspace(-1, 1, 100)
        param = nn.Parameter(storage[view])
        optimizer = kind([param], **HYPER)
        for _ in range(2):
            param.sin().sum().backward()
            optimizer.step()
        results.append(storage)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("ranks_in_job", [1, 2])
def test_fp32_and_bf16_weights_in_one_group(check, mode, ranks_in_job):
    make = with_tensors(lambda: [torch.randn(70 + at).to([torch.float32, torch.bfloat16][at % 2]) for at in range(6)])
    check(train_tensors, world=ranks_in_job, make=make, grad_mode=mode, lr=1.0, tolerance=2e-2)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(("dtype", "whole", "sharded"), [(torch.float32, 4, 12), (torch.bfloat16, 2, 14)])
def test_counted_bytes_follow_the_zero_2_formula(ranks, size, dtype, whole, sharded):
    def live_bytes():
        gc.collect()
        storages = (item.untyped_storage() for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter))
        extents = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
        total = reached = 0
        for start, stop in extents:
            total, reached = total + max(0, stop - max(start, reached)), max(reached, stop)
        return total

    def script():
        before = live_bytes()
        model = new_model(lambda: Net(width=256, depth=16), seed=rank()).to(dtype)  # no lost weight may stay
        optimizer = fused_dist_adam.AdamW(model.parameters(), distributed_size=size, bucket_cap_mb=0.26)
        for step in range(2):
            model(batch(step, 256)).backward()
            optimizer.step()
        count, report = sum(p.numel() for p in model.parameters()), optimizer.memory_report()
        assert live_bytes() - before == pytest.approx(report["total"], rel=0.01)
        assert (report["total"] - report["buffers"]) / count == pytest.approx(whole + sharded / size, rel=0.01)
        assert report["buffers"] <= 2 * 3 * 0.26 * 2**20

    ranks(4).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "gloo"})
