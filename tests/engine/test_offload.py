"""`offload()` and `reload()` on real ranks. The stand-in bus tells the host's memory from the device's."""

import contextlib
import copy
import gc
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fused_dist_adam
from tests.gpu_code.stand_in.bus import Bus, is_on_host
from tests.harness import HYPER, TINY_BUCKETS, Net, batch, new_model, rank, train

pytestmark = pytest.mark.filterwarnings("ignore:offload_state=True saves no memory")


class Run:
    def __init__(self, weights=torch.bfloat16, ddp=False, width=29, **options):
        self.model = new_model(lambda: Net(width)).to(weights)
        self.optimizer = fused_dist_adam.AdamW(self.model.parameters(), **HYPER | TINY_BUCKETS | options)
        self.optimizer.attach(self.model)
        self.forward = nn.parallel.DistributedDataParallel(self.model) if ddp else self.model
        self.weight = self.model.layers[0].weight
        self.steps = 0

    def backward(self):
        self.forward(batch(self.steps, self.model.width)).backward()

    def update(self):
        self.optimizer.clip_grad_norm(0.05)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return self

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.update()
        return self

    def result(self):
        return self.optimizer.state_dict()["state"], copy.deepcopy(self.model.state_dict())


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_the_device():
    """The extents of all live tensors that are not the host's."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    dense = [each for each in tensors if each.layout == torch.strided and not each.is_meta and not is_on_host(each)]
    return {(each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()) for each in dense}


def covered_bytes(extents):
    total = reached = 0
    for start, nbytes in sorted(extents):
        total, reached = total + max(0, start + nbytes - max(start, reached)), max(reached, start + nbytes)
    return total


@pytest.mark.parametrize("offload_state", [False, True])
def test_training_agrees_with_torch(check, offload_state):
    def script(run):
        norms = train(run, steps=2)
        if isinstance(run.optimizer, fused_dist_adam.AdamW):
            run.optimizer.offload()
            run.optimizer.reload()
        return norms + train(run, steps=2)

    check(script, offload_state=offload_state)


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (1, {}),
        (2, {"grad_mode": "full", "weights": torch.float32}),
        (2, {"ddp": True}),
        (2, {"static_graph": True, "offload_state": True}),
        (
            4,
            {
                "distributed_size": 2,
                "overlap_param_sync": True,
                "weights": torch.float32,
                "param_sync_dtype": torch.half,
            },
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_device_holds_only_the_weights_and_the_run_goes_on_with_the_same_bits(ranks, world, options):
    options = {"width": 256, "bucket_cap_mb": 0.25} | options

    def script():
        expected = Run(**options | {"offload_state": False}).train(3).result()
        with Bus().connected(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gc.collect()
            before = on_the_device()
            run = Run(**options).train()
            weights = sum(param.nbytes for param in run.model.parameters())
            assert covered_bytes(on_the_device() - before) > 1.5 * weights
            for _ in range(2):
                run.optimizer.offload()
                run.optimizer.offload()
                report = run.optimizer.memory_report()
                assert report["total"] == report["weights"] and report["host"] >= weights
                assert weights <= covered_bytes(on_the_device() - before) < 1.03 * weights
                run.optimizer.reload()
                run.optimizer.reload()
                run.train()
            assert_same_bits(run.result(), expected)
        told = [str(warning.message) for warning in caught]
        assert sum("cannot free the buckets" in message for message in told) == options.get("ddp", False)
        assert not any("after offload()" in message for message in told)

    ranks(world).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "gloo"})


def _backward_then_reload(run):
    run.backward()
    run.optimizer.reload()
    run.update()


def _saves(run):
    return run.result(), list(run.optimizer.state_norms().values())


def _loads(run):
    run.optimizer.load_state_dict(Run().train().optimizer.state_dict())


def _edits(run):
    with run.optimizer.full_state(run.weight) as state:
        state["exp_avg"][3:] *= 2
    for entry in run.optimizer.state.values():
        entry["exp_avg_sq"] = entry["exp_avg_sq"] * 3


def _adds_a_group(run):
    extra = nn.Parameter(torch.ones(300))
    run.optimizer.add_param_group({"params": [extra]})
    run.model.register_parameter("extra", extra)
    run.forward = lambda inputs: run.model(inputs) * extra.mean()


@pytest.mark.parametrize("action", [_backward_then_reload, _saves, _loads, _edits, _adds_a_group])
@pytest.mark.parametrize("offloading", [(0, 1), (1,)], ids=["all ranks", "one rank"])
def test_calls_while_offloaded_give_the_same_bits(ranks, action, offloading):
    def script(offloads):
        run = Run().train(2)
        if offloads:
            run.optimizer.offload()
        seen = action(run)
        if offloads and action is not _backward_then_reload:
            assert run.optimizer.memory_report()["moments"] == 0
        run.optimizer.reload()
        assert not any(is_on_host(entry["exp_avg"]) for entry in run.optimizer.state.values())
        return seen, run.train().result()

    def both():
        expected = script(False)
        with Bus().connected():
            assert_same_bits(script(rank() in offloading), expected)

    ranks(2).run(both)


def test_a_rank_that_forgets_to_reload_steps_right_and_is_told(ranks):
    def script():
        with Bus().connected():
            run = Run().train()
            run.optimizer.offload()
            if rank() == 0:
                run.optimizer.reload()
            with pytest.warns(UserWarning, match=r"Call reload\(\) first") if rank() else contextlib.nullcontext():
                run.train(2)
            assert_same_bits(run.result(), Run().train(3).result())

    ranks(2).run(script)


@pytest.mark.parametrize("synced", [True, False])
def test_between_two_microbatches_the_state_leaves_and_the_gradients_stay(ranks, mode, synced):
    def script(offloads):
        run = Run(grad_mode=mode).train()
        with contextlib.nullcontext() if synced else run.optimizer.no_sync():
            run.backward()
        if offloads:
            before = run.optimizer.memory_report()
            run.optimizer.offload()
            after = run.optimizer.memory_report()
            assert after["gradients"] == before["gradients"] > 0 and after["moments"] == after["master_weights"] == 0
            run.optimizer.reload()
        run.backward()
        return run.update().result()

    def both():
        expected = script(False)
        with Bus().connected():
            assert_same_bits(script(True), expected)

    ranks(2).run(both)


@pytest.mark.slow
def test_on_the_shared_transport_only_the_weights_stay(ranks):
    def script():
        run = Run(width=256, bucket_cap_mb=0.25).train(2)
        assert run.optimizer.memory_report()["buffers"]
        torch.distributed.barrier()
        run.optimizer.offload()
        report = run.optimizer.memory_report()
        assert report["total"] == report["weights"]
        trays = run.optimizer._engine.domain.transport._segments[rank()].trays
        assert not any(tray[:1024].any() for tray in trays)  # pages that the system has taken back read as zeros
        run.optimizer.reload()
        assert_same_bits(run.train().result(), Run(width=256, bucket_cap_mb=0.25).train(3).result())

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "shared"})


def test_gradients_that_the_model_has_zeroed_are_freed(ranks):
    def script():
        run = Run().train()
        with run.optimizer.no_sync():
            run.backward()
        run.model.zero_grad()
        run.optimizer.offload()
        assert run.optimizer.memory_report()["gradients"] == 0
        run.optimizer.reload()
        assert_same_bits(run.train().result(), Run().train(2).result())

    ranks(2).run(script)


@pytest.mark.slow
def test_offloading_in_or_after_a_failed_backward_is_refused_until_zero_grad(ranks):
    def script():
        run = Run().train()
        hook = run.weight.register_hook(lambda grad: run.optimizer.offload())
        with pytest.raises(RuntimeError, match="inside backward"):
            run.backward()
        hook.remove()
        run.model.zero_grad()
        with pytest.raises(RuntimeError, match="a backward that raised"):
            run.optimizer.offload()
        run.optimizer.zero_grad()
        run.optimizer.offload()
        run.optimizer.reload()
        assert_same_bits(run.train().result(), Run().train(2).result())

    ranks(2).run(script)


@pytest.mark.parametrize("offload_state", [False, True])
@pytest.mark.slow
def test_sharded_checkpoints_pass_through_the_host(ranks, tmp_path, offload_state):
    def script():
        with Bus().connected():
            run = Run(offload_state=offload_state).train(2)
            if not offload_state:
                earlier = run.optimizer.state_dict(sharded=True)
                run.optimizer.offload()
                with pytest.raises(RuntimeError, match="out of date"):
                    copy.deepcopy(earlier)
            dcp.save(run.optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
            resumed = Run(offload_state=offload_state)
            resumed.optimizer.offload()
            resumed.model.load_state_dict(run.model.state_dict())
            dcp.load(target := resumed.optimizer.state_dict(sharded=True), checkpoint_id=tmp_path)
            resumed.optimizer.load_state_dict(target)
            resumed.optimizer.reload()
            resumed.steps = 2
            assert_same_bits(resumed.train().result(), Run().train(3).result())

    ranks(2).run(script)


def test_weights_that_are_loaded_while_offloaded_still_settle_a_loaded_master():
    """A master halfway between two bf16 values is split according to how the model's weight was rounded."""
    with Bus().connected():
        weight = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
        optimizer, master = fused_dist_adam.AdamW([weight]), torch.full((4,), 1 + 2**-8)
        entry = {"step": 1, "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4), "master_param": master}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: entry}})
        optimizer.offload()
        weight.data.copy_(master)
        assert_same_bits(optimizer.state_dict()["state"][0]["master_param"], master)


def test_a_moment_that_the_script_holds_follows_the_state():
    with Bus().connected():
        run = Run().train()
        moment = run.optimizer.state[run.weight]["exp_avg"]
        run.optimizer.offload()
        assert is_on_host(moment)
        moment.zero_()
        run.optimizer.reload()
        assert not is_on_host(moment)
        assert not run.optimizer.state_dict()["state"][0]["exp_avg"].any()


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.slow
def test_a_trainer_that_moves_the_state_to_the_device_leaves_it_on_the_host(ranks, world):
    def script():
        run = Run(offload_state=True).train()
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        with pytest.warns(UserWarning, match="leaves them there"):
            for entry in run.optimizer.state.values():
                for key in entry.keys() - {"step"}:
                    entry[key] = entry[key].to(torch.device("meta"), non_blocking=True)
        moment = run.optimizer.state[run.weight]["exp_avg"]
        assert moment.to("meta", copy=True).is_meta and moment.abs().to("meta").is_meta
        assert moment.to(torch.float64).dtype == torch.float64
        assert_same_bits(run.train().result(), Run().train(2).result())

    ranks(world).run(script)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_odd_parameters_are_staged_to_the_same_bits(backend):
    def script(**options):
        values = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
        tensors = [values.clone()[:, ::2], values.clone().t(), values.double(), values.half(), values[0, 0], values[:0]]
        params = [nn.Parameter(tensor) for tensor in tensors]
        params[3].requires_grad_(False)
        optimizer = fused_dist_adam.AdamW(params, backend=backend, **HYPER | TINY_BUCKETS | options)
        for _ in range(3):
            sum(param.float().sin().sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.offload()
            optimizer.reload()
            params[3].requires_grad_()
        return params, optimizer.state_dict()["state"]

    expected = script()
    with Bus().connected():
        assert_same_bits(script(offload_state=True), expected)


def test_what_apexs_gradient_buffer_holds_stays():
    def script(offloads):
        run = Run(contiguous_grad_buffer=True)
        run.optimizer.grad_buffer_view(run.weight).fill_(1)
        if offloads:
            run.optimizer.offload()
            run.optimizer.reload()
        return run.train().result()

    assert_same_bits(script(True), script(False))


def test_offload_state_on_a_cpu_says_that_it_saves_nothing():
    with pytest.warns(UserWarning, match="saves no memory"):
        Run(offload_state=True).train()
