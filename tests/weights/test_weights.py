"""Weights that scripts load, edit, move and save, with and without gather overlap."""

import copy
import io
import warnings
from unittest import TestCase, mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fused_dist_adam
from tests.harness import HYPER, TINY_BUCKETS, Net, attached, batch, compare, new_model, rank, train

MASTER_MODES = [
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"store_params": True}),
    (torch.bfloat16, {"store_params": False}),
    (torch.float16, {}),
]
EDITS = {
    "load_state_dict": lambda model, source: model.load_state_dict(source.state_dict()),
    "data.copy_": lambda model, source: [p.data.copy_(q) for p, q in pairs(model, source)],
    "data =": lambda model, source: [setattr(p, "data", q.detach().clone()) for p, q in pairs(model, source)],
    "vector": lambda model, source: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(source.parameters()), model.parameters()
    ),
}


def pairs(model, other):
    return zip(model.parameters(), other.parameters(), strict=True)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("dtype", "options"), MASTER_MODES, ids=str)
@pytest.mark.slow
def test_edited_weights_survive_a_step_at_lr_zero(ranks, world, dtype, options):
    def script():
        for edit in EDITS.values():
            model, source = new_model().to(dtype), new_model(seed=1).to(dtype)
            source.layers[0].weight.data[:6] = 0
            optimizer = fused_dist_adam.AdamW(model.parameters(), **HYPER, **TINY_BUCKETS, **options)
            for lr in (0.01, 0, 0.01):
                if lr == 0:
                    edit(model, source)
                optimizer.param_groups[0]["lr"] = lr
                model(batch(0)).backward()
                optimizer.step()
                optimizer.zero_grad()
                assert all(torch.equal(*pair) for pair in pairs(model, source)) == (lr == 0)

    ranks(world).run(script)


@pytest.mark.parametrize("options", [{}, {"store_params": True}], ids=str)
def test_tiny_updates_add_up_in_bf16(options):
    param = nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
    optimizer = fused_dist_adam.Adam([param], lr=1e-5, **options)
    param.grad = torch.ones_like(param)
    for _ in range(1000):
        optimizer.step()
    assert torch.equal(param, torch.full_like(param, 0.99))


def test_a_saved_submodule_holds_only_itself(ranks, tmp_path):
    def script():
        model = new_model(lambda: Net(width=64))
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0, 64)).backward()
        optimizer.step()
        with warnings.catch_warnings(action="error"):
            torch.save(model.layers[1].bias, bias := io.BytesIO())
            torch.save(model, io.BytesIO())
        assert bias.tell() < 4096
        safetensors.torch.save_model(model, path := f"{tmp_path}/{rank()}")
        torch.testing.assert_close(safetensors.torch.load_file(path), model.state_dict())
        torch.testing.assert_close(copy.deepcopy(model).state_dict(), model.state_dict())

    ranks(2).run(script)


@pytest.mark.parametrize("world", [1, 2])
def test_autograd_notices_a_step_between_forward_and_backward(ranks, world):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model(batch(0)).backward()
        loss = model(batch(1))
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    ranks(world).run(script)


def test_a_conversion_is_adopted_in_one_process(check):
    def script(run):
        norms = train(run, 2)
        run.model.double()
        for state in () if hasattr(run.optimizer, "no_sync") else run.optimizer.state.values():
            state.update(exp_avg=state["exp_avg"].double(), exp_avg_sq=state["exp_avg_sq"].double())
        return norms + train(run, 2)

    check(script, world=1)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("move", [torch.clone, lambda weight: weight.t().contiguous().t()], ids=["clone", "transpose"])
def test_weights_that_get_new_storage_between_clip_and_step(check, world, move):
    def script(run):
        for step in range(3):
            run.backward(run.model(batch(step)))
            run.clip(0.05)
            for param in run.model.parameters():
                param.data = move(param.data)
            run.optimizer.step()
            run.optimizer.zero_grad()

    check(script, world=world)


def test_a_conversion_of_sharded_weights_is_refused(ranks, mode):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters(), grad_mode=mode)
        model.to(torch.bfloat16 if rank() else torch.float32)
        for use in (model(batch(0)).backward, optimizer.step):
            with pytest.raises(RuntimeError, match="Convert the model before"):
                use()

    ranks(2).run(script)


@pytest.mark.parametrize("world", [1, 2])
def test_a_change_of_memory_format_is_adopted(check, world):
    def script(run):
        for step in range(3):
            run.backward(run.model(batch(step, 75).view(5, 3, 5, 5)).square().mean())
            run.optimizer.step()
            run.model.to(memory_format=torch.contiguous_format if step else torch.channels_last).cpu()
            run.optimizer.zero_grad()

    check(script, world=world, make=lambda: nn.Conv2d(3, 7, 3), grad_mode="full")


def test_a_step_after_the_parameters_were_replaced_raises(ranks):
    def script():
        model = new_model()
        optimizer = fused_dist_adam.AdamW(model.parameters())
        model.load_state_dict(new_model(seed=1).state_dict(), assign=True)
        model(batch(0)).backward()
        with pytest.raises(RuntimeError, match="another parameter in the place of"):
            optimizer.step()

    ranks(2).run(script)


class Unruly(nn.Module):
    """Uses its children out of order, and their weights without calling them."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(12, 12)
        self.attention = nn.MultiheadAttention(12, 2)
        self.recurrent = nn.GRU(12, 12)
        self.extra = nn.ParameterList([torch.randn(12, 12)])
        self.first = nn.Linear(13, 12)

    def forward(self, x):
        x = nn.functional.linear(x, self.first.weight, self.first.bias) @ self.extra[0]
        return self.last(self.recurrent(self.attention(x, x, x)[0])[0]).square().mean()


@pytest.mark.parametrize("transport", ["shared", "gloo", "native"])
def test_gather_overlap_gives_fresh_weights_in_any_order(check, transport):
    check(attached(train), make=Unruly, overlap_param_sync=True, env={"FUSED_DIST_ADAM_TRANSPORT": transport})


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.state_dict(),
        lambda model: dict(model.named_parameters()),
        lambda model: copy.deepcopy(model).state_dict(),
        lambda model: model.load_state_dict(new_model(seed=3).state_dict()) and None,
    ],
    ids=["state_dict", "parameters", "deepcopy", "load_state_dict"],
)
def test_weights_are_fresh_straight_after_an_overlapped_step(check, read):
    def script(run):
        train(run, 2)
        return copy.deepcopy(read(run.model))

    check(attached(script), overlap_param_sync=True)


def test_forward_starts_before_the_last_gather_is_waited_for(ranks):
    def script():
        ours = compare(attached(train), overlap_param_sync=True)
        gathers, pending = ours.optimizer._engine.gathers, []
        ours.model.layers[0].register_forward_hook(
            lambda *_: pending.append(ours.optimizer._engine.domain.placement.bucket_of[7] in gathers.pending)
        )
        train(ours, 2)
        assert pending == [False, True]

    ranks(2).run(script)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_gathers_many_messages_in_few_launches(ranks, overlap):
    def script():
        model = new_model(lambda: Net(width=128))
        with mock.patch("fused_dist_adam.comm.transport.native.COALESCING_BACKENDS", {"gloo"}):  # as NCCL does
            optimizer = fused_dist_adam.AdamW(model.parameters(), bucket_cap_mb=0.001, overlap_param_sync=overlap)
        optimizer.attach(model)
        model(batch(0, 128)).backward()
        with TestCase().assertLogs("fused_dist_adam.collectives", "DEBUG") as logs:
            optimizer.step()
        optimizer.param_sync()
        launches = sum("all-gather" in line and "bucket of" in line for line in logs.output)
        buckets = optimizer._engine.domain.placement.buckets
        assert sum(len(bucket.messages) for bucket in buckets) > 100
        assert 1 < launches <= 6 + overlap * len(buckets)
        theirs = nn.utils.parameters_to_vector(model.parameters()).detach()
        ours = theirs.clone()
        torch.distributed.broadcast(theirs, 0)
        assert torch.equal(ours, theirs)

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})


@pytest.mark.parametrize("held", ["parameters", "state_dict"])
@pytest.mark.parametrize("use", ["average", "edit", "copy", "loss"])
def test_references_from_before_an_overlapped_step_see_its_result(check, held, use):
    def script(run):
        weights = [*run.model.parameters()] if held == "parameters" else [*run.model.state_dict().values()]
        seen = [weight.detach().clone() for weight in weights]
        for _ in range(2):
            train(run, 1)
            if use == "average":
                with torch.no_grad():
                    torch._foreach_lerp_(seen, weights, 0.5)
            elif use == "edit":
                weights[4].data.clamp_(-0.1, 0.1)
            elif use == "copy":
                seen = copy.deepcopy(weights)
                assert type(seen[0]) is type(weights[0]) in (nn.Parameter, torch.Tensor)
            else:
                run.backward(weights[4].square().sum() + run.model(batch(0)))
        return seen

    check(attached(script), overlap_param_sync=True)


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("kind", ["subclass", "dtensor", "local part"])
def test_an_older_reference_to_any_kind_of_parameter_sees_an_overlapped_step(ranks, kind):
    def script():
        mesh, results = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp")), []
        for overlap in (False, True):
            model = nn.Linear(64, 64, bias=False)
            if kind == "subclass":
                model.weight = Tagged(torch.ones(64, 64))
            else:
                model.weight = nn.Parameter(DTensor.from_local(torch.ones(64, 64), mesh["tp"], [Shard(0)]))
            weight, own_class = model.weight, type(model.weight)
            options = {"model": model, "process_group": mesh.get_group("dp"), "overlap_param_sync": overlap}
            optimizer = fused_dist_adam.AdamW([weight], **options)
            with torch.no_grad():
                held = weight.to_local() if kind == "local part" else weight
            can_wait = held is weight or held is weight._local_tensor  # as torch 2.11 gives it
            weight.square().sum().backward()
            optimizer.step()
            assert (type(weight) is not own_class) == (overlap and can_wait)  # or the step has waited
            results.append(torch.clone(held).detach())
            assert type(weight) is own_class
        torch.testing.assert_close(*results, rtol=0, atol=0)

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "gloo"})


def test_a_gradient_from_an_extension_that_did_not_wait_is_refused(ranks):
    def script():
        ours = compare(attached(train), overlap_param_sync=True)
        weight = ours.model.layers[2].weight
        train(ours, 1)
        with torch._C.DisableTorchFunction():
            loss = weight.square().sum()
        with pytest.raises(RuntimeError, match="param_sync"):
            loss.backward()

    ranks(2).run(script)


def test_overlap_without_attach_warns_once_and_is_right(ranks):
    def script():
        with pytest.warns(UserWarning, match="attach") as caught:
            compare(train, overlap_param_sync=True)
        assert sum(warning.category is UserWarning for warning in caught) == 1

    ranks(2).run(script)


@pytest.mark.filterwarnings("ignore")
def test_scripted_modules_get_fresh_weights(check):
    def script(run):
        run.model.layers[1] = torch.jit._script.script(run.model.layers[1])  # no longer public in torch 2.16
        return attached(train)(run)

    check(script, overlap_param_sync=True)


@pytest.mark.compiled
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("eager_steps", [0, 1])
def test_compiling_the_model_with_its_loss_breaks_no_graph(check, overlap, eager_steps):
    def script(run):
        torch.compiler.reset()
        norms = train(run, eager_steps)
        compiled = torch.compile(lambda x: run.model(x) * 2, fullgraph=True, backend="aot_eager")
        for step in range(3):
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                run.backward(compiled(batch(step)))
            norms.append(run.clip(0.05))
            run.optimizer.step()
            run.optimizer.zero_grad()
        return norms

    check(attached(script), overlap_param_sync=overlap)
