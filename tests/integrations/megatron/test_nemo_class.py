"""NeMo's options, which need no NeMo, and its class under Megatron's parallel state."""

import gc
import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import Ranks

pytestmark = pytest.mark.framework


def build(model=None, **options):
    from fused_dist_adam.integrations.nemo import MegatronDistributedFusedAdam

    return MegatronDistributedFusedAdam((model or nn.Linear(32, 32, bias=False)).parameters(), **options)


def shards(**options):
    (state,) = build(**options).state.values()
    return 1024 // state["exp_avg"].numel()


def arrange(**sizes):
    from tests.integrations.megatron import training

    training.arrange(**sizes) if sizes else training.forget_arrangement()


def create_groups(size):
    from fused_dist_adam.integrations.nemo import create_distributed_pgs

    return create_distributed_pgs(distributed_size=size)


def both_groups(created):
    return {name: created[name] for name in ("distributed_process_group", "redundant_process_group")}


def described(created):
    """With the ranks of each group in its place."""
    return {**created, **{name: dist.get_process_group_ranks(group) for name, group in both_groups(created).items()}}


def test_created_groups_have_nemos_form_and_train_as_adamw(ranks):
    def run():
        from fused_dist_adam import DistributedFusedAdam
        from fused_dist_adam.integrations.nemo import MegatronDistributedFusedAdam

        arrange()
        rank = dist.get_rank()
        inputs = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))

        def train(kind, batch, **groups):
            torch.manual_seed(0)
            model = nn.Linear(32, 32, bias=False)
            optimizer = kind(model.parameters(), lr=1e-2, eps=1e-2, weight_decay=0, **groups)
            model(batch).square().mean().backward()
            optimizer.step()
            return model.weight, optimizer.state[model.weight]["exp_avg"].numel()

        expected, _ = train(torch.optim.AdamW, inputs)
        for size in (1, 2, 4):
            created = create_groups(size)
            assert described(created) == {
                "world_size": 4,
                "rank": rank,
                "devices": size,
                "nodes": 4 // size,
                "node_id": rank // size,
                "device_id": rank % size,
                "distributed_process_group": [other for other in range(4) if other // size == rank // size],
                "redundant_process_group": list(range(rank % size, 4, size)),
            }
            for kind in (DistributedFusedAdam, MegatronDistributedFusedAdam):
                weight, moments = train(kind, inputs[rank], **both_groups(created))
                torch.testing.assert_close(weight, expected)
                assert moments == 1024 // size

    ranks(4).run(run)


def test_the_next_optimizer_of_that_size_uses_the_created_groups(ranks):
    def run():
        arrange()
        replicas = create_groups(2)["redundant_process_group"]
        first, second = build(distributed_size=2), build(distributed_size=2)
        assert first._engine.topology.replica_group is replicas
        assert second._engine.topology.replica_group is replicas
        arrange(tp=2)
        assert create_groups(1)["redundant_process_group"] is build(distributed_size=1)._engine.topology.replica_group

    ranks(4).run(run)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("ways", [("passed", "passed"), ("prepared", "prepared"), ("passed", "own"), ("own", "own")])
def test_two_optimizers_whose_layers_the_ranks_run_in_different_orders(ranks, ways, tp):
    def halves():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(2))) for _ in range(2))

    def loss(model, rank):
        inputs = torch.randn(4, 32, generator=torch.Generator().manual_seed(rank))
        return model[rank % 2](model[1 - rank % 2](inputs)).square().mean()

    def run():
        arrange(tp=tp) if tp > 1 else arrange()
        model, expected, optimizers = halves(), halves(), []
        for half, way in zip(model, ways, strict=True):
            created = None if way == "own" else create_groups(2)
            groups = both_groups(created) if way == "passed" else {"distributed_size": 2}
            optimizers.append(build(half, lr=1e-2, eps=1e-2, bucket_cap_mb=1 / 256, **groups))
        optimizers.append(torch.optim.AdamW(expected.parameters(), lr=1e-2, eps=1e-2, weight_decay=0))
        for _ in range(2):
            loss(model, dist.get_rank() // tp).backward()
            torch.stack([loss(expected, rank) for rank in range(4 // tp)]).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())

    ranks(4).run(run, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})  # as on NCCL: shared memory keeps the two apart


def test_creating_groups_runs_no_collective_that_would_take_sharp_from_the_scripts_first():
    def run():
        from fused_dist_adam.integrations.nemo import create_distribute_within_nodes_pgs

        def launched():
            return [group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map]

        for create in (lambda: create_groups(2), lambda: create_groups(1), create_distribute_within_nodes_pgs):
            create()
        assert set(launched()) == {0}

    fresh = Ranks(4)
    try:
        fresh.run(run)
    finally:
        fresh.close()


def test_groups_can_be_destroyed_and_created_again(ranks):
    def run():
        arrange()
        for group in both_groups(create_groups(2)).values():
            dist.destroy_process_group(group)
        assert shards(**both_groups(create_groups(2))) == 2

    ranks(4).run(run)


def test_megatrons_data_parallel_group_is_handed_on_to_a_later_optimizer(ranks):
    def run():
        arrange(tp=2)
        from megatron.core import parallel_state

        for _ in range(2):
            gc.collect()
            assert build()._engine.topology.shard_group is parallel_state.get_data_parallel_group(True)

    ranks(4).run(run)


def test_groups_are_cut_from_the_data_parallel_ranks_or_refused(ranks):
    def on_hosts(hosts):
        from fused_dist_adam.integrations.nemo import create_distribute_within_nodes_pgs

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: hosts[dist.get_rank()])
            patch.setattr(torch.cuda, "device_count", lambda: 8)
            return described(create_distribute_within_nodes_pgs())

    def run():
        arrange()
        rank = dist.get_rank()
        assert on_hosts("aabb")["distributed_process_group"] == [[0, 1], [2, 3]][rank // 2]
        with pytest.raises(ValueError, match="equally many consecutive"):
            on_hosts("aaab")
        for size, message in [(3, "does not divide the 4"), (None, "positive integer"), (4, "different values")]:
            with pytest.raises(ValueError, match=message):
                create_groups(size if rank == 1 else 2)
        too_early = both_groups(create_groups(2))

        arrange(tp=2)
        created = on_hosts("aaaa")
        assert created["distributed_process_group"] == [rank % 2, rank % 2 + 2]
        assert (created["rank"], created["world_size"], created["nodes"]) == (rank // 2, 2, 1)
        with pytest.raises(ValueError, match="does not divide the 2 data-parallel ranks"):
            create_groups(4)
        with pytest.raises(ValueError, match="after initialize_model_parallel"):
            build(**too_early)

        of_half_the_ranks = both_groups(create_groups(2))
        arrange(tp=1)
        with pytest.raises(ValueError, match="after initialize_model_parallel"):
            build(**of_half_the_ranks)

    ranks(4).run(run)


def test_creating_groups_before_the_ranks_have_started_is_refused():
    with pytest.raises(RuntimeError, match="init_process_group"):
        create_groups(1)


def test_distribute_within_nodes_counts_the_ranks_on_the_node(ranks):
    def on_hosts(hosts, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: hosts[dist.get_rank()])
            patch.setattr(torch.cuda, "device_count", lambda: 8)
            return shards(distribute_within_nodes=True, **options)

    def run():
        arrange()
        assert [on_hosts(hosts) for hosts in ("aaaa", "aabb", "abcd")] == [4, 2, 1]
        for hosts in ("aaab", "abab"):
            with pytest.raises(ValueError, match="equally many consecutive"):
                on_hosts(hosts)
        with pytest.raises(ValueError, match=r"distributed_size=4 contradicts .* a node has 2"):
            on_hosts("aabb", distributed_size=4)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(os.environ, "LOCAL_WORLD_SIZE", "2")
            assert on_hosts("aaaa") == 2
        arrange(tp=2)
        assert [on_hosts(hosts) for hosts in ("aaaa", "aabb")] == [2, 1]

    ranks(4).run(run)


def test_values_from_yaml_are_parsed_or_refused_on_every_rank(ranks):
    def run():
        arrange()
        for text, dtype in [("bf16", torch.bfloat16), ("torch.float16", torch.float16), ("FP32", torch.float32)]:
            (state,) = build(dtype=text, grad_sync_dtype=text, param_sync_dtype=text).state.values()
            assert state["exp_avg"].dtype == dtype
        assert shards(disable_distributed_parameters=True, distributed_size=1, lock_timeout=1.5) == 1
        for options, message in [
            ({"grad_sync_dtype": "nn"}, "grad_sync_dtype='nn' is not supported"),
            ({"lock_timeout": "soon"}, "lock_timeout"),
            ({"distribute_within_nodes": "false"}, "must be true or false"),
            ({"distributed_size": 3}, "distributed_size"),
            ({"disable_distributed_parameters": True, "distributed_size": 2}, "means a size of 1"),
            ({"disable_distributed_parameters": True, "distribute_within_nodes": True}, "contradicts"),
        ]:
            with pytest.raises(ValueError, match=message):
                build(**(options if dist.get_rank() == 1 else {}))

    ranks(2).run(run)


def tensor_parallel_model():
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            common = {"config": ModelParallelConfig(use_cpu_initialization=True), "init_method": nn.init.normal_}
            self.up = ColumnParallelLinear(16, 32, **common)
            self.down = RowParallelLinear(32, 16, bias=True, input_is_parallel=True, skip_bias_add=False, **common)

        def forward(self, x):
            return self.down(self.up(x)[0].tanh())[0].square().mean()

    return Model()


@pytest.mark.parametrize("ready_made", [False, True])
def test_under_tensor_parallelism_it_shards_over_data_parallel_ranks_and_clips_the_whole_model(ranks, ready_made):
    def run():
        inputs = torch.randn(3, 2, 5, 16, generator=torch.Generator().manual_seed(0))
        arrange(tp=1)
        whole = tensor_parallel_model()
        reference = torch.optim.AdamW(whole.parameters(), lr=1e-2, eps=1e-2, weight_decay=0)
        norms = []
        for batch in inputs:
            reference.zero_grad()
            whole(batch).backward()
            norms.append(nn.utils.clip_grad_norm_(whole.parameters(), 0.5))
            reference.step()

        arrange(tp=2)
        from megatron.core import parallel_state

        model = tensor_parallel_model()
        groups = both_groups(create_groups(2)) if ready_made else {"distributed_size": 2}
        optimizer = build(model, lr=1e-2, eps=1e-2, **groups)
        for batch, norm in zip(inputs, norms, strict=True):
            optimizer.zero_grad()
            model(batch[dist.get_rank() // 2][None]).backward()
            torch.testing.assert_close(optimizer.grad_norm(across=parallel_state.get_model_parallel_group()), norm)
            torch.testing.assert_close(optimizer.clip_grad_norm(0.5), norm)
            optimizer.step()
        torch.testing.assert_close(model.up.weight, whole.up.weight.chunk(2)[dist.get_rank() % 2])
        torch.testing.assert_close(model.down.bias, whole.down.bias)

        optimizer.zero_grad()
        model(batch[dist.get_rank() // 2][None]).backward()
        norm, others = optimizer.grad_norm(model.up.parameters()), optimizer.grad_norm(model.down.parameters())
        optimizer.clip_grad_norm(norm / 2, model.up.parameters())  # all are scaled, so copies of a weight stay equal
        torch.testing.assert_close(optimizer.grad_norm(model.down.parameters()), others / 2, rtol=1e-4, atol=0)
        with pytest.raises(ValueError, match="does not divide the 2 data-parallel ranks"):
            build(model, distributed_size=4)
        model.up.weight.allreduce = False
        with pytest.raises(ValueError, match="has experts"):
            build(model)

    ranks(4).run(run)


def test_full_gradients_can_be_summed_over_tensor_parallel_ranks(ranks):
    def run():
        arrange(tp=2)
        from megatron.core import parallel_state

        model = nn.Linear(8, 8)
        nn.init.zeros_(model.bias)
        optimizer = build(model, lr=1.0, eps=5.0, grad_mode="full")
        (model(torch.ones(8)) * (dist.get_rank() + 1)).sum().backward()
        dist.all_reduce(model.bias.grad, group=parallel_state.get_tensor_model_parallel_group())
        optimizer.step()
        torch.testing.assert_close(model.bias.data, torch.full((8,), -0.5))  # a gradient of 5, over 5 + eps

    ranks(4).run(run)


def test_a_trunk_in_megatrons_own_wrapper_is_left_to_it(ranks):
    def run():
        arrange(tp=1)
        from tests.integrations.megatron import training

        trunk, head = nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False)
        nn.init.zeros_(trunk.weight)
        nn.init.ones_(head.weight)
        trunk.register_buffer("rank", torch.tensor(dist.get_rank()))
        config = training.TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
        wrapped = training.DistributedDataParallel(config, training.DistributedDataParallelConfig(), trunk)
        model = nn.Sequential(wrapped, head)
        optimizer = build(head)
        for _ in range(2):
            wrapped.zero_grad_buffer()
            model(torch.full((4,), 1.0 + dist.get_rank())).backward()
            wrapped.finish_grad_sync()
            optimizer.step()
            optimizer.zero_grad()
            assert torch.equal(trunk.weight.main_grad, torch.full((4, 4), 1.5))
            assert trunk.weight.grad is None and trunk.rank == dist.get_rank()

    ranks(2).run(run)
