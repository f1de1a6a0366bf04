"""A mixture of experts on 4 ranks, against one process on the whole batch."""

import contextlib
import functools
import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel as DDP

from examples import mixture_of_experts as moe
from fused_dist_adam import AdamW
from tests.harness import HYPER, batch, compare, logged, rank, train, world

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
BUCKETS = {"bucket_cap_mb": 1 / 128}


@functools.cache
def mesh_of(*shape, names=("dp", "ep")):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def tokens(step, of):
    """So few that some experts get none."""
    return batch(step, moe.WIDTH, of)[: 1 + step % 2]


def loss_of(model, step, is_whole):
    x = torch.cat([tokens(step, of) for of in range(world())]) if is_whole else tokens(step, rank())
    return model(x).square().mean()


def counterparts(model, whole, mesh):
    """Each parameter of this rank's model, with that of the model which has all experts."""
    for name, param in model.named_parameters():
        layer, is_expert, rest = name.partition(".experts.")
        if is_expert:
            index = int(rest[0]) + mesh["ep"].get_local_rank() * moe.EXPERTS // mesh["ep"].size()
            name = f"{layer}.experts.{index}{rest[1:]}"
        yield param, whole.get_parameter(name)


def ignore_experts(model):
    DDP._set_params_and_buffers_to_ignore_for_model(model, [n for n, _ in model.named_parameters() if ".experts." in n])


def train_beside_one_process(mesh, model, optimizers, clip, forward=None, microbatches=1, syncer=None, steps=5):
    whole, had_idle_expert = moe.new_model(None), False
    reference = torch.optim.AdamW(whole.parameters(), **HYPER)
    for step in range(steps):
        for micro in range(microbatches):
            with syncer.no_sync() if syncer and micro == 1 else contextlib.nullcontext():
                loss_of(forward or model, step + 10 * micro, is_whole=False).backward()
            loss_of(whole, step + 10 * micro, is_whole=True).backward()
        had_idle_expert |= any(param.grad is None for param in whole.parameters())
        torch.testing.assert_close(clip(), nn.utils.clip_grad_norm_(whole.parameters(), 0.5), **CLOSE)
        for optimizer in (*optimizers, reference):
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 2)
    assert had_idle_expert or microbatches > 1
    for ours, theirs in counterparts(model, whole, mesh):
        torch.testing.assert_close(ours, theirs, **CLOSE)


def torchs_clip(model):
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5)


@pytest.mark.parametrize(
    ("expert_ranks", "transport", "options", "of_group"),
    [
        (2, "shared", {}, {}),
        (2, "native", {"distributed_size": 2, "overlap_param_sync": True}, {"distributed_size": "1"}),
        (2, "gloo", {}, {}),
        (4, "native", {}, {}),
        (4, "shared", {"overlap_grad_sync": False}, {}),
        (1, "gloo", {}, {"distributed_size": 2}),
    ],
)
@pytest.mark.parametrize("microbatches", [1, 3])
def test_experts_train_as_in_one_process(ranks, expert_ranks, transport, options, of_group, microbatches):
    def script():
        mesh = mesh_of(4 // expert_ranks, expert_ranks)
        model = moe.new_model(mesh.get_group("ep"))
        groups = moe.parameter_groups(model, mesh.get_group("dp"))
        groups[1] |= of_group
        optimizer = AdamW(groups, **HYPER, **BUCKETS, **options, model=model)
        assert "process_group" in groups[1] and not {"process_group", "distributed_size"} & {*optimizer.param_groups[1]}
        clip = functools.partial(optimizer.clip_grad_norm, 0.5) if transport == "gloo" else torchs_clip(model)
        train_beside_one_process(mesh, model, [optimizer], clip, microbatches=microbatches, syncer=optimizer)

    ranks(4).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": transport})


def test_plain_gradients_are_refused_for_experts(ranks):
    def script():
        mesh = mesh_of(2, 2)
        model = moe.new_model(mesh.get_group("ep"))
        with pytest.raises(ValueError, match=r"another norm or overflow.*Drop that option"):
            AdamW(moe.parameter_groups(model, mesh.get_group("dp")), grad_mode="full")
        optimizer = AdamW(moe.parameter_groups(model, mesh.get_group("dp")), **HYPER)
        train_beside_one_process(mesh, model, [optimizer], torchs_clip(model))

    ranks(4).run(script)


@pytest.mark.parametrize("how", ["added later", "rebuilt", "wrapper first", "wrapper later", "on a mesh"])
@pytest.mark.slow
def test_other_ways_to_build_it(ranks, how):
    def script():
        mesh = mesh_of(2, 2)
        model = forward = moe.new_model(mesh.get_group("ep"))
        shared, experts = groups = moe.parameter_groups(model, mesh.get_group("dp"))
        if how == "wrapper first":
            ignore_experts(model)
            forward = DDP(model)
        options = HYPER | BUCKETS | ({"device_mesh": mesh} if how == "on a mesh" else {})
        optimizer = AdamW([shared] if how == "added later" else groups, **options)
        if how == "added later":
            optimizer.add_param_group(experts)
        elif how == "rebuilt":
            optimizer = AdamW(model.parameters(), **options)
        elif how == "wrapper later":
            with pytest.raises(ValueError, match="_set_params_and_buffers_to_ignore_for_model"):
                DDP(model)
            ignore_experts(model)
            forward = DDP(model)
        train_beside_one_process(mesh, model, [optimizer], torchs_clip(model), forward)

    ranks(4).run(script)


@pytest.mark.parametrize("expert_ranks", [2, 4])
@pytest.mark.parametrize("experts_first", [False, True])
def test_one_norm_over_a_second_optimizer_that_has_the_experts(ranks, expert_ranks, experts_first):
    def script():
        mesh = mesh_of(4 // expert_ranks, expert_ranks)
        model, whole = moe.new_model(mesh.get_group("ep")), moe.new_model(None)
        shared, experts = (group["params"] for group in moe.parameter_groups(model, None))
        builds = [lambda: AdamW(shared), lambda: AdamW(experts, process_group=mesh.get_group("dp"))]
        optimizers = [build() for build in builds[:: -1 if experts_first else 1]]
        x = torch.randn(4, 32, moe.WIDTH, generator=torch.Generator().manual_seed(0))
        model(x[rank()]).square().mean().backward()
        whole(x.flatten(0, 1)).square().mean().backward()
        for name, param in whole.named_parameters():
            param.grad *= (
                expert_ranks if ".experts." in name else 1
            )  # their optimizer takes the mean over its own ranks
        torch.testing.assert_close(torchs_clip(model)(), torchs_clip(whole)(), **CLOSE)
        for optimizer in optimizers:
            optimizer.step()

    ranks(4).run(script)


def test_an_experts_frozen_weight_outside_the_optimizer_raises_and_the_advice_works(ranks):
    def script():
        mesh = mesh_of(2, 2)
        model = moe.new_model(mesh.get_group("ep"))
        own = model[0].experts[0][0].requires_grad_(False).weight.clone()
        groups = moe.parameter_groups(model, mesh.get_group("dp"))
        optimizer = AdamW(
            [each | {"params": [(n, p) for n, p in each["params"] if p.requires_grad]} for each in groups]
        )
        with pytest.raises(RuntimeError, match="Pass the frozen weights to the optimizer too"):
            loss_of(model, 0, is_whole=False).backward()
        model.zero_grad()
        optimizer = AdamW(groups)
        loss_of(model, 0, is_whole=False).backward()
        optimizer.step()
        assert torch.equal(model[0].experts[0][0].weight, own)

    ranks(4).run(script)


def test_an_overflow_in_one_expert_skips_the_step_on_all_ranks(ranks):
    def script():
        mesh = mesh_of(2, 2)
        model, scaler = moe.new_model(mesh.get_group("ep")), torch.amp.GradScaler("cpu")
        optimizer = AdamW(moe.parameter_groups(model, mesh.get_group("dp")))
        before = [param.detach().clone() for param in model.parameters()]
        poison = model[0].experts[0][0].bias.sum() * (torch.inf if rank() == 3 else 0)
        scaler.scale(loss_of(model, 1, is_whole=False) + poison).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0**15 and all(map(torch.equal, before, model.parameters()))

    ranks(4).run(script)


@pytest.mark.slow
def test_all_ranks_launch_in_one_order_beside_the_all_to_alls(ranks):
    def script():
        mesh = mesh_of(2, 2)
        model = moe.new_model(mesh.get_group("ep"))
        groups = moe.parameter_groups(model, mesh.get_group("dp"))
        optimizer = AdamW(groups, bucket_cap_mb=1 / 1024, process_group=dist.new_group())
        with logged() as lines, pytest.MonkeyPatch.context() as patch:
            exchange = dist.all_to_all_single
            patch.setattr(dist, "all_to_all_single", lambda *a, **k: (lines.append("#: tokens"), exchange(*a, **k)))
            for step in range(5):  # the first has tokens for all experts, and sets the order
                model(tokens(step, rank()) if step else torch.randn(64, moe.WIDTH)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return [line.partition(": ")[2] for line in lines if line.startswith("#")]

    first, *others = ranks(4).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})
    assert all(other == first for other in others)
    kinds = [kind for kind, _ in itertools.groupby(line for line in first if "tokens" in line or ".experts." in line)]
    assert any("scatter" in one and other == "tokens" for one, other in itertools.pairwise(kinds))


class Stacked(nn.Module):
    """Each rank's tokens pass through all experts, which are one DTensor."""

    def __init__(self, mesh=None):
        super().__init__()
        torch.manual_seed(0)
        self.dense, experts, self.mesh = nn.Linear(13, 13), torch.randn(7, 13, 13), mesh
        if mesh is not None:
            own = experts.chunk(mesh.size())[mesh.get_local_rank()]
            experts = DTensor.from_local(own, mesh, [Shard(0)], shape=experts.shape, stride=experts.stride())
        self.experts = nn.Parameter(experts)

    def forward(self, x):
        x = self.dense(x)
        if self.mesh is None:
            return (x @ self.experts).tanh().sum(0).square().mean()
        rows, group = [len(x)] * self.mesh.size(), self.mesh.get_group()
        results = (moe.AllToAll.apply(x.repeat(len(rows), 1), rows, rows, group) @ self.experts.to_local()).tanh()
        return moe.AllToAll.apply(results.sum(0), rows, rows, group).unflatten(0, (-1, len(x))).sum(0).square().mean()


@pytest.mark.parametrize(("expert_ranks", "passes_mesh"), [(2, True), (2, False), (4, True)])
def test_dtensor_experts_beside_plain_weights(ranks, expert_ranks, passes_mesh):
    def script():
        mesh = mesh_of(4 // expert_ranks, expert_ranks)
        model, whole = Stacked(mesh["ep"]), Stacked()
        ours = AdamW(model.parameters(), **HYPER, bucket_cap_mb=1 / 2048, device_mesh=mesh if passes_mesh else None)
        theirs = torch.optim.AdamW(whole.parameters(), **HYPER)
        for step in range(3):
            model(batch(step)).backward()
            whole(torch.cat([batch(step, of=of) for of in range(4)])).backward()
            torch.testing.assert_close(torchs_clip(model)(), torchs_clip(whole)(), **CLOSE)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(
            [model.experts.full_tensor(), model.dense.weight], [whole.experts, whole.dense.weight], **CLOSE
        )

    ranks(4).run(script)


@pytest.mark.parametrize("kind", ["dtensor", "plain"])
def test_frozen_experts_on_a_mesh_need_not_be_passed_once_they_are_known(ranks, kind):
    def script():
        mesh = mesh_of(2, 2)
        if kind == "dtensor":
            model, whole = Stacked(mesh["ep"]), Stacked()
        else:
            model, whole = moe.new_model(mesh.get_group("ep")), moe.new_model(None)
        shared, theirs = (
            [
                param
                for name, param in each.named_parameters()
                if param.requires_grad_("experts" not in name).requires_grad
            ]
            for each in (model, whole)
        )
        if kind == "plain":
            with pytest.raises(ValueError, match="frozen ones too, in a parameter group"):
                AdamW(shared, device_mesh=mesh)
            AdamW(moe.parameter_groups(model, mesh.get_group("dp")), device_mesh=mesh)
        optimizers = AdamW(shared, **HYPER, device_mesh=mesh), torch.optim.AdamW(theirs, **HYPER)
        x = torch.stack([batch(0, 13 if kind == "dtensor" else moe.WIDTH, of) for of in range(4)])
        (model(x[rank()]).mean() + whole(x.flatten(0, 1)).mean()).backward()
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(shared, theirs, **CLOSE)

    ranks(4).run(script)


@pytest.mark.parametrize("advice", ["pass them", "average them"])
def test_experts_that_another_optimizer_would_step_apart_are_refused_and_the_advice_works(ranks, advice):
    def script():
        mesh = mesh_of(2, 2)
        model = Stacked(mesh["ep"])
        with pytest.raises(ValueError, match=r"split over an expert axis.* Pass it to the optimizer"):
            AdamW(model.dense.parameters(), also_reduce=[model.experts])
        _optimizer = AdamW(model.dense.parameters())
        model(batch(0)).backward()
        with pytest.raises(RuntimeError, match="An expert must be in an optimizer of ours"):
            torch.optim.SGD([model.experts]).step()

        model, whole = Stacked(mesh["ep"]), Stacked()
        if advice == "pass them":
            optimizers = [AdamW(model.parameters(), **HYPER)]
        else:
            optimizers = [AdamW(model.dense.parameters(), also_reduce=()), torch.optim.AdamW([model.experts], **HYPER)]
        model(batch(0)).backward()
        whole(torch.cat([batch(0, of=of) for of in range(4)])).backward()
        if advice == "average them":
            dist.all_reduce(model.experts.grad.to_local().div_(4), group=mesh.get_group("dp"))
        for optimizer in (*optimizers, torch.optim.AdamW(whole.parameters(), **HYPER)):
            optimizer.step()
        torch.testing.assert_close(model.experts.full_tensor(), whole.experts, **CLOSE)

    ranks(4).run(script)


def test_plain_experts_that_are_later_left_to_sgd_are_refused(ranks):
    def script():
        mesh = mesh_of(2, 2)
        model = moe.new_model(mesh.get_group("ep"))
        shared, experts = groups = moe.parameter_groups(model, mesh.get_group("dp"))
        AdamW(groups)
        _optimizer = AdamW([shared])
        model(torch.randn(64, moe.WIDTH)).sum().backward()
        with pytest.raises(RuntimeError, match="An expert must be in an optimizer of ours"):
            torch.optim.SGD(experts["params"]).step()

    ranks(4).run(script)


def test_experts_on_an_axis_that_looks_tensor_parallel_are_refused(ranks):
    def script():
        mesh = mesh_of(2, 2, names=("dp", "model"))
        model = Stacked(mesh["model"])
        optimizer = AdamW(model.parameters(), device_mesh=mesh)
        model(batch(0)).backward()
        with pytest.raises(RuntimeError, match='name that axis of the mesh "ep"'):
            optimizer.step()

    ranks(4).run(script)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (lambda mesh: {"process_group": "dp"}, "no process group of this rank"),
        (lambda mesh: {"distributed_size": 2}, 'no "process_group"'),
        (lambda mesh: {"device_mesh": mesh["dp"]}, "only the constructor takes"),
        (lambda mesh: {"distributed_process_group": mesh.get_group("dp")}, "only the constructor takes"),
        (lambda mesh: {"process_group": mesh.get_group("dp"), "distributed_size": "all"}, "a positive integer"),
        (lambda mesh: {"process_group": mesh.get_group("dp"), "distributed_size": 3}, "does not divide"),
        (lambda mesh: {"process_group": mesh.get_group("dp" if rank() else "ep")}, "has named another group"),
        (lambda mesh: {"process_group": mesh.get_group("dp")} if rank() else {}, "who holds parameter 0"),
    ],
)
def test_a_group_that_cannot_work_is_refused_and_changes_nothing(ranks, keys, message):
    def script():
        layer = nn.Linear(2, 2)
        nn.init.constant_(layer.weight, rank())
        with pytest.raises(ValueError, match=message):
            AdamW([{"params": layer.parameters(), **keys(mesh_of(2, 2))}])
        assert (layer.weight == rank()).all()

    ranks(4).run(script)


@pytest.mark.skipif("sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="torch 2.11 sorts them")
def test_a_group_whose_ranks_are_not_sorted(ranks):
    def script():
        compare(train, process_group=dist.new_group([1, 2, 3, 0], sort_ranks=False), distributed_size=2)

    ranks(4).run(script)
