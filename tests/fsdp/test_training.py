"""Training under FSDP2, against the same script with torch's AdamW."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fused_dist_adam import AdamW, AdamW8bit
from fused_dist_adam._platform.torch_private import collectives_launched
from tests.fsdp.harness import (
    CLIP,
    assert_identical,
    assert_matches,
    backward,
    build,
    clip_by_hand,
    clip_ours,
    clip_stock,
    mesh_of,
    net,
    outcome,
    train,
    whole,
)
from tests.harness import HYPER, logged, new_model

pytestmark = pytest.mark.slow


def no_clip(model, optimizer):
    return None


@pytest.mark.parametrize(("layout", "world"), [("fsdp", 2), ("columns", 2), ("hsdp", 2), ("hsdp", 4), ("tp", 4)])
def test_it_matches_torchs_adamw_with_accumulation_and_clipping(ranks, layout, world):
    def script():
        reference = build(torch.optim.AdamW, layout)
        norms, expected = train(*reference), outcome(*reference)
        for clip in (clip_ours, clip_by_hand if layout == "tp" else clip_stock):
            ours = build(AdamW, layout)
            torch.testing.assert_close(train(*ours, clip=clip), norms)
            assert_matches(outcome(*ours), expected)

    ranks(world).run(script)


def test_mixed_precision_matches_torchs_adamw(ranks):
    def script():
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        reference, ours = (build(kind, policy=policy) for kind in (torch.optim.AdamW, AdamW))
        torch.testing.assert_close(train(*ours, clip=clip_ours), train(*reference))
        assert_matches(outcome(*ours), outcome(*reference))

    ranks(2).run(script)


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "tolerance"),
    [
        (AdamW, torch.bfloat16, {}, 1e-6),
        (AdamW, torch.float16, {}, 1e-6),
        (AdamW, torch.bfloat16, {"offload_state": True, "store_params": True}, 1e-6),
        (AdamW8bit, torch.bfloat16, {}, 2e-3),
    ],
)
def test_16_bit_weights_get_master_weights(ranks, kind, dtype, options, tolerance):
    def script():
        model, optimizer = build(kind, dtype=dtype, **options)
        masters = [whole(param).float() for param in model.parameters()]
        start, reference = [master.clone() for master in masters], torch.optim.AdamW(masters, **HYPER)
        for step in range(3):
            backward(model, step)
            for master, param in zip(masters, model.parameters(), strict=True):
                master.grad = whole(param.grad).float()
            reference.step()
            optimizer.step()
            optimizer.zero_grad()
        found = outcome(model, optimizer)
        ours = [entry["master_param"] for entry in found["state"].values()]
        torch.testing.assert_close(ours, masters, rtol=0, atol=tolerance)
        torch.testing.assert_close(found["weights"], masters, rtol=2**-7, atol=tolerance, check_dtype=False)
        assert (masters[-1] - start[-1]).abs().max() > 10 * tolerance

    ranks(2).run(script)


def test_an_ignored_parameter_cannot_be_added_or_thawed_unawares(ranks):
    def script():
        model = new_model(net)
        fully_shard(model, mesh=mesh_of("fsdp"), ignored_params=set(model[1].requires_grad_(False).parameters()))
        model.copies, model.input_dtype = 1, torch.float32
        optimizer = AdamW(model.parameters())
        with pytest.raises(ValueError, match="FSDP2 does not manage"):
            optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})
        assert len(optimizer.param_groups) == 1
        train(model, optimizer, [0], no_clip)
        model[1].requires_grad_(True)
        with pytest.raises(ValueError, match="FSDP2 does not manage parameter 2"):
            train(model, optimizer, [1], no_clip)

    ranks(2).run(script)


def test_experts_on_a_mesh_of_their_own_need_no_option_unless_it_leaves_ranks_out(ranks):
    def run(kind, mesh):
        model = fully_shard(new_model(net), mesh=mesh_of("fsdp"))
        experts = nn.Parameter(distribute_tensor(torch.ones(2, 8), mesh, [Shard(0)]))
        optimizer = kind([{"params": model.parameters()}, {"params": [experts]}], **HYPER)
        for step in range(3):
            model(experts.to_local() * (1 + step + dist.get_rank())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return outcome(model, optimizer), whole(experts)

    def script():
        own = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
        (ours, experts), (reference, expected) = run(AdamW, own), run(torch.optim.AdamW, own)
        assert_matches(ours, reference)
        torch.testing.assert_close(experts, expected)
        with pytest.raises(ValueError, match="FSDP2 does not manage parameter 10"):
            run(AdamW, mesh_of("hsdp")["dp"])

    ranks(2).run(script)


def test_ignored_parameters_are_each_ranks_own_as_with_torch_if_the_script_says_so(ranks):
    def script():
        with pytest.raises(ValueError, match=r'FSDP2 does not manage parameter 2.*grad_mode="external"'):
            build(AdamW, ignore=True)
        ours = build(AdamW, ignore=True, grad_mode="external")
        reference = build(torch.optim.AdamW, ignore=True)
        for run in (ours, reference):
            train(*run, clip=no_clip)
        assert_matches(outcome(*ours), outcome(*reference))
        backward(ours[0], 3)
        return ours[0][1].weight.tolist(), ours[1].grad_norm().item()

    (first, first_norm), (second, second_norm) = ranks(2).run(script)
    assert first != second and first_norm == second_norm


def test_ignored_parameters_that_the_script_reduces_count_once_in_the_norm(ranks):
    def reducing(clip):
        def run(model, optimizer):
            for param in model[1].parameters():
                dist.all_reduce(param.grad)
            return clip(model, optimizer)

        return run

    def script():
        ours = build(AdamW, "hsdp", ignore=True, grad_mode="external")
        reference = build(torch.optim.AdamW, "hsdp", ignore=True)
        expected = train(*reference, clip=reducing(clip_by_hand))
        torch.testing.assert_close(train(*ours, clip=reducing(clip_ours)), expected)
        assert_matches(outcome(*ours), outcome(*reference))

    ranks(4).run(script)


def test_a_model_from_the_meta_device_with_a_group_added_and_a_layer_thawed(ranks):
    def run(kind):
        with torch.device("meta"):
            model = net()
        model[0].requires_grad_(False)
        fully_shard(model, mesh=mesh_of("fsdp")).to_empty(device="cpu")
        model.load_state_dict(build(kind)[0].state_dict())
        model.copies, model.input_dtype = 1, torch.float32
        optimizer = kind(model[:3].parameters(), **HYPER)
        optimizer.add_param_group({"params": model[3:].parameters(), "lr": 0.02})
        train(model, optimizer, [0], no_clip)
        model[0].requires_grad_(True)
        train(model, optimizer, [1, 2], no_clip)
        return outcome(model, optimizer)

    ranks(2).run(lambda: assert_matches(run(AdamW), run(torch.optim.AdamW)))


def test_the_ranks_of_one_mesh_need_no_others(ranks):
    """As the stages of a pipeline, which may build different numbers of optimizers."""

    def script():
        mesh = mesh_of("hsdp")
        if mesh.get_local_rank("replicate") == 0:
            model = fully_shard(new_model(net), mesh=mesh["dp"])
            optimizer = AdamW(model.parameters())
            model(torch.ones(2, 8)).sum().backward()
            torch.testing.assert_close(optimizer.grad_norm(), clip_stock(model, optimizer))
            optimizer.step()
            assert optimizer.state_dict(sharded=False)["state"][0]["exp_avg"].shape == (13, 8)

    ranks(4).run(script)


def test_a_step_takes_the_steady_path_and_sends_nothing(ranks):
    def script():
        model, optimizer = build(AdamW, ignore=True, grad_mode="external")
        train(model, optimizer, range(2), clip_ours)
        backward(model, 2)
        optimizer.clip_grad_norm(CLIP)
        sent = collectives_launched(mesh_of("fsdp").get_group())
        with logged() as lines:
            optimizer.step()
        assert lines == ["step 3 took the steady path"]
        assert collectives_launched(mesh_of("fsdp").get_group()) == sent > 0

    ranks(2).run(script)


def test_a_gradient_that_is_cut_otherwise_leaves_the_steady_path(ranks):
    def script():
        mesh = mesh_of("fsdp")
        param = nn.Parameter(DTensor.from_local(torch.zeros(3), mesh, [Replicate()]))
        optimizer = AdamW([*build(AdamW)[0].parameters(), param], betas=(0.0, 0.9), grad_mode="external")
        for placement in (Replicate(), Replicate(), Partial(), Partial()):
            param.grad = DTensor.from_local(torch.ones(3), mesh, [placement])
            optimizer.step()
            assert optimizer.state[param]["exp_avg"].to_local().tolist() == [2.0 if placement.is_partial() else 1.0] * 3

    ranks(2).run(script)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_grad_sync_refuses_gradients_that_fsdp_holds_back_until_a_backward_reduces_them(ranks, reduce_dtype):
    def script():
        model = fully_shard(nn.Linear(4, 4), mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
        optimizer = AdamW(model.parameters())
        model.set_requires_gradient_sync(False)
        model(torch.ones(4)).sum().backward()
        with pytest.raises(RuntimeError, match=r"set_requires_gradient_sync\(True\)"):
            optimizer.grad_sync()
        model.set_requires_gradient_sync(True)
        model(torch.ones(4)).sum().backward()
        optimizer.grad_sync()
        assert optimizer.grad_norm().item() == pytest.approx(2 * 20**0.5)

    ranks(2).run(script)


def test_our_no_sync_warns_and_a_backward_after_our_clip_is_refused(ranks):
    def script():
        model, optimizer = build(AdamW)
        with pytest.warns(UserWarning, match="use the model's set_requires_gradient_sync"), optimizer.no_sync():
            backward(model, 0)
        optimizer.clip_grad_norm(CLIP)
        backward(model, 1)
        with pytest.raises(RuntimeError, match=r"changed after optimizer\.clip_grad_norm"):
            optimizer.step()

    ranks(2).run(script)


@pytest.mark.parametrize(("layout", "kind"), [("hsdp", AdamW), ("tp", AdamW), ("tp", AdamW8bit)])
def test_the_whole_state_can_be_read_and_edited(ranks, layout, kind):
    def script():
        model, optimizer = build(kind, layout)
        train(model, optimizer, [0])
        saved, norms = outcome(model, optimizer)["state"], optimizer.state_norms()
        for row, param in enumerate(model.parameters()):
            torch.testing.assert_close(norms[param]["exp_avg"], saved[row]["exp_avg"].norm())
        with optimizer.full_state(model[2].weight) as state:
            assert_identical(state, saved[4])
            state["exp_avg"][7:] = 0
        saved[4]["exp_avg"][7:] = 0
        tolerance = 0.05 * saved[4]["exp_avg"].abs().max().item() if kind is AdamW8bit else 0
        torch.testing.assert_close(outcome(model, optimizer)["state"], saved, rtol=0, atol=tolerance)
        with pytest.raises(ValueError, match="different edits"), optimizer.full_state(model[2].weight) as state:
            state["exp_avg"] *= 1 + dist.get_rank() // 2
        moment = optimizer.state[model[0].weight]["exp_avg"]
        assert_identical(moment.full_tensor(), saved[0]["exp_avg"])
        assert moment.shape == model[0].weight.shape and moment.placements == model[0].weight.placements
        moment.mul_(2)
        moment.to_local().mul_(2)
        optimizer.state[model[0].weight]["exp_avg_sq"] = 16 * optimizer.state[model[0].weight]["exp_avg_sq"]
        found = outcome(model, optimizer)["state"][0]
        assert_identical(
            [found["exp_avg"] / 4, found["exp_avg_sq"] / 16], [saved[0]["exp_avg"], saved[0]["exp_avg_sq"]]
        )

    ranks(4).run(script)


def test_options_that_do_not_apply_are_refused_by_name_on_all_ranks(ranks):
    def script():
        model, _ = build(AdamW)
        options = {"distributed_size": 2, "process_group": dist.group.WORLD, "device_mesh": mesh_of("fsdp")}
        options |= {"grad_mode": "sharded", "average_grad_sync": False, "overlap_grad_sync": False}
        options |= {"overlap_param_sync": True, "bucket_cap_mb": 1, "pipeline_size": 3, "static_graph": True}
        options |= {"grad_sync_dtype": torch.float32, "param_sync_dtype": torch.bfloat16}
        for name, value in options.items():
            with pytest.raises(ValueError, match=f"{name}.* does not apply to parameters that fully_shard"):
                AdamW(model.parameters(), **({name: value} if dist.get_rank() else {}))

    ranks(2).run(script)


def test_beside_muon_under_one_clip_with_an_offload_policy_and_a_scaler(ranks):
    def run(kind):
        policy = torch.distributed.fsdp.CPUOffloadPolicy(pin_memory=False)
        model = fully_shard(new_model(net), mesh=mesh_of("fsdp"), offload_policy=policy)
        matrix, *others = model.parameters()
        optimizers, scaler = (torch.optim.Muon([matrix]), kind(others, eps=0.01)), torch.amp.GradScaler("cpu")
        for step in range(3):
            scaler.scale(model(torch.full((2, 8), 1.0 + step + dist.get_rank())).square().mean()).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        return [param.detach().to_local() for param in model.parameters()]

    ranks(2).run(lambda: torch.testing.assert_close(run(AdamW), run(torch.optim.AdamW)))


def test_also_reduce_and_sharding_after_construction_are_named(ranks):
    def script():
        model, plain = new_model(net), list(nn.Linear(2, 2).parameters())
        early = AdamW(model.parameters())
        sharded = list(fully_shard(model, mesh=mesh_of("fsdp")).parameters())
        for own in (plain, sharded[1:]):
            with pytest.raises(ValueError, match="also_reduce lists a parameter that fully_shard has sharded"):
                AdamW(own, also_reduce=sharded[:1])
        with pytest.raises(RuntimeError, match="also_reduce cannot work"):
            AdamW(sharded, also_reduce=plain)
        model(torch.ones(2, 8)).sum().backward()
        with pytest.raises(RuntimeError, match="as by fully_shard"):
            early.step()
        early.param_groups[0]["params"] = sharded  # as Accelerate does
        early.step()
        assert early.state[sharded[0]]["step"] == 1

    def one_layer():
        model = new_model(net)
        early = AdamW(model.parameters())
        fully_shard(model[0], mesh=mesh_of("fsdp"))
        model(torch.ones(2, 8)).sum().backward()
        with pytest.raises(RuntimeError, match="as by fully_shard"):
            early.step()

    ranks(2).run(script)
    ranks(2).run(one_layer)


def test_parameters_whose_updates_would_be_lost_are_refused(ranks):
    def script():
        model = fully_shard(new_model(net), mesh=mesh_of("hsdp"))  # whose shard axis has one rank
        optimizer = AdamW(nn.Linear(2, 2).parameters())
        with pytest.raises(ValueError, match="fully_shard has sharded"):
            optimizer.add_param_group({"params": model.parameters()})
        assert len(optimizer.param_groups) == 1
        model(torch.ones(2, 8))
        with pytest.raises(ValueError, match=r"call model\.reshard"):
            AdamW(model.parameters())
        model.reshard()
        AdamW(model.parameters())
        split = parallelize_module(nn.Linear(2, 2), init_device_mesh("cpu", (2,)), ColwiseParallel())
        with pytest.raises(ValueError, match="not by fully_shard"):
            AdamW(split.parameters())

    ranks(2).run(script)


def test_the_example_learns_and_resumes_on_other_ranks(ranks, tmp_path):
    def script(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["fsdp.py", str(tmp_path), *arguments])
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            for name in ("init_process_group", "destroy_process_group"):  # the ranks serve other tests
                patch.setattr(dist, name, lambda *_: None)
            found = runpy.run_path(str(Path(__file__).parents[2] / "examples/fsdp.py"), run_name="__main__")
        return found["losses"], float(found["optimizer"].state_dict()["state"][0]["step"])

    first, _ = ranks(2).run(script, "--steps", "15", env={"LOCAL_WORLD_SIZE": "2"})[0]
    second, steps = ranks(4).run(script, "--steps", "2", env={"LOCAL_WORLD_SIZE": "4"})[0]
    assert steps == 17 and second[0] < 0.6 * first[0]


@pytest.mark.parametrize("advice", ["alone", "world"])
def test_an_ignored_parameter_in_an_optimizer_of_its_own_raises_and_the_advice_works(ranks, advice):
    def script():
        model, _ = build(torch.optim.AdamW, ignore=True)
        nn.init.constant_(model[1].weight, 1 + dist.get_rank())
        with pytest.raises(ValueError, match=r"is ignored by fully_shard.* process_group"):
            AdamW(model[1].parameters())
        group = dist.new_subgroups(1)[0] if advice == "alone" else dist.group.WORLD
        optimizer = AdamW(model[1].parameters(), process_group=group)
        backward(model, 0)
        optimizer.step()
        return model[1].weight.round().unique().item()

    assert ranks(2).run(script) == ([1, 2] if advice == "alone" else [1, 1])


def test_foreach_edits_of_8_bit_moments_arrive_and_a_bare_reduction_is_refused(ranks):
    def script():
        model, optimizer = build(AdamW8bit)
        backward(model, 0)
        optimizer.step()
        moments = [entry["exp_avg"] for entry in optimizer.state.values()]
        with pytest.raises(RuntimeError, match=r"only this rank's part.* full_tensor\(\)"):
            moments[0].norm()
        assert moments[0].full_tensor().norm() > 0
        torch._foreach_zero_(moments)
        assert not any(moment.full_tensor().any() for moment in moments)

    ranks(2).run(script)
