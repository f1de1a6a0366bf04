"""State on the host, with a second memory whose copies or kernels run late, against state that stays on the device."""

import copy
import functools
import warnings
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_dist_adam import AdamW8bit, DistributedFusedAdam
from fused_dist_adam._platform import copies
from fused_dist_adam.state.memory import Staging
from fused_dist_adam.state.state import State

from .stand_in.bus import Bus, Queue, is_on_host
from .stand_in.nccl import Job
from .stand_in.stream import Graph, Stream, gpu_branches
from .training import Script

BF16, FP16 = torch.bfloat16, torch.float16
SCRIPTS = {
    "fp32": Script(clip="torch"),
    "bf16": Script({"overlap_param_sync": True}, BF16, synced=(False, True)),
    "fp16 with amsgrad": Script({"amsgrad": True, "grad_mode": "full"}, FP16),
    "scaled moments": Script({"dtype": FP16, "with_scaled_states": True, "amsgrad": True}, BF16),
    "bf16 moments": Script({"dtype": BF16, "static_graph": True}, clip="optimizer"),
    "branches": Script({"param_sync_dtype": FP16}, branches=True),
    "8-bit": Script({}, BF16, clip="optimizer", kind=AdamW8bit),
}
PLAIN = Script({}, BF16)
WINDOW = 2**12  # bytes: the scripts' `bucket_cap_mb`

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture(autouse=True)
def branches():
    with gpu_branches():
        yield


@pytest.fixture
def bus():
    with Bus().connected() as connected:
        yield connected


class Run:
    def __init__(self, script=PLAIN, rank=0, **options):
        self.script, self.rank = script.with_options(**options), rank
        self.model, self.optimizer = self.script.build()
        self.steps = 0

    def backward(self):
        batches, skips = self.script.batches(self.steps, self.rank), self.script.skips(self.steps, self.rank)
        self.script.backward(self.model, self.optimizer, batches, skips)

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.script.update(self.model, self.optimizer)
            self.steps += 1
        return self

    def result(self):
        return self.optimizer.state_dict()["state"], copy.deepcopy(self.model.state_dict())


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_ranks(ranks, function):
    return [function(0)] if ranks == 1 else Job(ranks).run(function)


@pytest.mark.parametrize(("ranks", "size"), [(1, 1), (4, 2)])
@pytest.mark.parametrize("name", SCRIPTS)
def test_staged_state_gives_the_same_bits(name, ranks, size):
    def train(rank, **options):
        return Run(SCRIPTS[name], rank, distributed_size=size, **options).train(3).result()

    expected = on_ranks(ranks, train)
    for late in ("copies", "kernels"):
        with Bus(late).connected():
            assert_same_bits(on_ranks(ranks, functools.partial(train, offload_state=True)), expected)


@pytest.mark.parametrize("offload_state", [False, True])
def test_ranks_that_offload_with_gathers_in_flight_go_on_with_the_same_bits(offload_state):
    script, job = SCRIPTS["bf16"].with_options(distributed_size=2), Job(4)

    def train(rank):
        run = Run(script, rank, offload_state=offload_state)
        for _ in range(3):
            run.train()
            assert job.in_flight[rank]
            if rank != 1:
                run.optimizer.offload()
                assert not job.in_flight[rank]
                assert all(is_on_host(entry["exp_avg"]) for entry in run.optimizer.state.values())
                run.optimizer.reload()
                assert {is_on_host(entry["exp_avg"]) for entry in run.optimizer.state.values()} == {offload_state}
        return run.result()

    expected = Job(4).run(lambda rank: Run(script, rank).train(3).result())
    with Bus().connected():
        assert_same_bits(job.run(train), expected)


def _without_wait_of(pick):
    """Leave out the waits of one of a `Staging`'s streams."""

    def plant(monkeypatch, bus):
        build = Staging.__init__

        def build_faulty(staging, device):
            build(staging, device)
            pick(staging, bus).wait_event = lambda event: None

        monkeypatch.setattr(Staging, "__init__", build_faulty)

    return plant


def _without(owner, name):
    return lambda monkeypatch, bus: monkeypatch.setattr(owner, name, lambda *arguments: None)


def _trains(**options):
    return Run(**options).train(3).result()


def _reads_a_held_moment(**options):
    run = Run(**options)
    moment = run.optimizer.state[run.model.layers[2].bias]["exp_avg"]
    run.train(2)
    return moment.clone()


def _saves_while_offloaded(offload_state):
    run = Run().train()
    if offload_state:
        run.optimizer.offload()
    return run.result()


FAULTS = {  # how it is planted, what must be late for it to show, and a script that it breaks
    "a kernel does not wait for its upload": (_without_wait_of(lambda _, bus: bus.compute), "copies", _trains),
    "an upload does not wait for its buffer": (_without_wait_of(lambda own, _: own._uploads), "copies", _trains),
    "a download does not wait for its kernel": (_without_wait_of(lambda own, _: own._downloads), "kernels", _trains),
    "a checkpoint does not wait for the downloads": (_without(Staging, "finish"), "copies", _trains),
    "a step does not wait for a reader": (_without(State, "finish_copies_if_held"), "copies", _reads_a_held_moment),
    "offload() does not wait for its copies": (_without(Queue, "synchronize"), "copies", _saves_while_offloaded),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_wait_is_caught_here_and_not_by_prompt_copies(fault, monkeypatch):
    plant, late, script = FAULTS[fault]
    expected = script(offload_state=False)
    with Bus(late).connected():
        assert_same_bits(script(offload_state=True), expected)
    bus = Bus(late)
    plant(monkeypatch, bus)
    assert_same_bits(script(offload_state=True), expected)
    with bus.connected():
        broken = script(offload_state=True)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_bits(broken, expected)


def test_the_host_never_waits_and_gathers_start_between_the_copies(bus):
    def train(rank):
        run = Run(PLAIN, rank, offload_state=True, static_graph=True).train(2)
        bus.log.clear()
        waits = bus.host_waits
        run.backward()
        with Stream() as stream:
            run.optimizer.step()
        assert (stream.syncs, bus.host_waits) == ([], waits)
        assert len(bus.queues) == 3  # the compute stream, and one each way
        kinds = [kind for kind, _ in bus.log]
        assert "in" in kinds[kinds.index("gather") :]
        moved = [[nbytes for kind, nbytes in bus.log if kind == way] for way in ("in", "out")]
        assert max(moved[0]) <= WINDOW
        assert sum(moved[0]) == sum(moved[1]) == run.optimizer.memory_report()["host"]

    Job(2).run(train)


def test_state_without_a_gradient_does_not_travel(bus):
    run = Run(offload_state=True).train()
    bus.log.clear()
    run.model.layers[0].bias.sum().backward()
    run.optimizer.step()
    assert [kind for kind, _ in bus.log] == ["in", "out", "gather"]


class _Allocations(TorchDispatchMode):
    """The most bytes at once that torch's operations have allocated. Pinned memory does not pass through here."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        self._live |= {leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)} - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def test_the_device_holds_three_windows_of_the_state_and_never_all_of_it(bus):
    weight, window = torch.ones(2**18, dtype=BF16, requires_grad=True), 2**16
    weight.grad, peaks = torch.ones_like(weight), {}
    for offload_state in (False, True):
        with _Allocations() as allocations:
            optimizer = DistributedFusedAdam([weight], offload_state=offload_state, bucket_cap_mb=window / 2**20)
            optimizer.step()
        peaks[offload_state] = allocations.peak
    assert peaks[False] > 10 * len(weight) and 2 * window < peaks[True] < 4 * window
    held = {"weights": weight.nbytes, "gradients": weight.nbytes, "moments": 0, "master_weights": 0}
    held["buffers"] = pytest.approx(3 * window, rel=0.03)
    assert optimizer.memory_report() == held | {
        "total": pytest.approx(2**20 + 3 * window, rel=0.01),
        "host": 10 * 2**18,
    }


def test_later_offloads_pin_no_more_memory(bus):
    run = Run()
    for _ in range(3):
        run.train().optimizer.offload()
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        run.optimizer.reload()
    report = run.optimizer.memory_report()
    assert bus.pinned_bytes == report["host"] == report["moments"] + report["master_weights"]


def _reads(run):
    return run.optimizer.state[run.model.layers[2].bias]["exp_avg"].clone()


def _edits_in_place(run):
    for entry in run.optimizer.state.values():
        entry["exp_avg"].mul_(0.5)


def _replaces(run):
    for entry in run.optimizer.state.values():
        entry["exp_avg"] = entry["exp_avg"] * 0.5


def _clears(run):
    run.optimizer.state.clear()


def _edits_through_full_state(run):
    with run.optimizer.full_state(run.model.layers[2].bias) as state:
        state["exp_avg"][:100] = 0
    return list(run.optimizer.state_norms().values())


def _loads_an_earlier_state(run):
    run.optimizer.load_state_dict(Run().train().optimizer.state_dict())


def _loads_its_own_sharded_state(run):
    saved = copy.deepcopy(run.optimizer.state_dict(sharded=True))
    run.train().optimizer.load_state_dict(saved)


def _turns_on_amsgrad(run):
    run.optimizer.param_groups[0]["amsgrad"] = True


def _skips_a_step(run):
    run.backward()
    run.optimizer.found_inf = torch.ones(())  # as GradScaler does, for a skip on the device
    run.optimizer.step()
    del run.optimizer.found_inf
    run.optimizer.zero_grad()


def _converts_the_model(run):
    run.model.float()
    run.script = Script(run.script.options)


def _goes_on_with_a_copy(run):
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))


@pytest.mark.parametrize(
    "action",
    [
        _reads,
        _edits_in_place,
        _replaces,
        _clears,
        _edits_through_full_state,
        _loads_an_earlier_state,
        _loads_its_own_sharded_state,
        _turns_on_amsgrad,
        _skips_a_step,
        _converts_the_model,
        _goes_on_with_a_copy,
    ],
)
def test_what_a_script_does_while_downloads_are_in_flight(action):
    def script(**options):
        run = Run(**options).train(2)
        return action(run), run.train().result()

    expected = script()
    with Bus().connected():
        assert_same_bits(script(offload_state=True), expected)


@pytest.mark.parametrize("action", [_clears, _edits_through_full_state, _loads_its_own_sharded_state])
@pytest.mark.parametrize("offload_state", [False, True])
def test_8_bit_state_is_edited_and_loaded_on_the_host(action, offload_state):
    def script(leaves, **options):
        run = Run(SCRIPTS["8-bit"], **options).train(2)
        if leaves:
            run.optimizer.offload()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"step\(\) was called after offload")
            seen = action(run)
        run.optimizer.reload()
        return seen, run.train().result()

    expected = script(False)
    with Bus().connected():
        assert_same_bits(script(not offload_state, offload_state=offload_state), expected)


@pytest.mark.parametrize("copies_before", [6, 7], ids=["after an upload", "after a download"])
@pytest.mark.parametrize("loads", [False, True])
def test_an_interrupted_step_is_loud_and_mixes_up_no_windows(copies_before, loads, bus, monkeypatch):
    run = Run(offload_state=True).train()
    saved, start, count = copy.deepcopy(run.optimizer).state_dict(), copies.start, iter(range(copies_before))
    weights = copy.deepcopy(run.model.state_dict())

    def start_and_interrupt(*arguments):
        start(*arguments)
        if next(count, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copies, "start", start_and_interrupt)
        run.train()
    if loads:
        run.optimizer.zero_grad()
        run.model.load_state_dict(weights)
        run.optimizer.load_state_dict(saved)
        assert_same_bits(run.train().result(), Run().train(2).result())
        return
    for _ in range(2):
        with pytest.raises(RuntimeError, match="was interrupted"):
            run.optimizer.step()
        run.model.float()  # nor does following a converted model hide it


def test_running_out_of_either_memory_changes_nothing(bus, monkeypatch):
    run = Run().train()
    for call, owner, name in ((run.optimizer.offload, copies, "start"), (run.optimizer.reload, torch, "empty_like")):
        before = run.optimizer.memory_report()
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(owner, name, lambda *_, **__: (_ for _ in ()).throw(torch.OutOfMemoryError()))
            call()
        assert run.optimizer.memory_report() == before
        call()
    assert_same_bits(run.train().result(), Run().train(2).result())


@pytest.mark.parametrize(
    ("options", "captures_step"),
    [
        ({"capturable": True}, True),
        ({"static_graph": True}, False),
        ({"static_graph": True, "grad_mode": "full"}, False),
    ],
)
def test_offload_is_refused_once_a_graph_holds_its_memory(options, captures_step):
    def train(rank):
        run = Run(Script(options), rank).train(2)
        run.optimizer.offload()  # before a capture it is fine
        run.optimizer.reload()
        run.train(2)
        batches = run.script.batches(0, rank)
        with Graph():
            run.script.backward(run.model, run.optimizer, batches)
            if captures_step:
                run.optimizer.step()
        run.optimizer.zero_grad()
        before = run.optimizer.memory_report()
        with pytest.raises(RuntimeError, match="captured CUDA graph uses"):
            run.optimizer.offload()
        assert run.optimizer.memory_report() == before

    Job(2).run(train)


def test_nothing_that_moves_the_state_can_be_captured():
    with pytest.raises(ValueError, match="cannot be combined with capturable"):
        Run(offload_state=True, capturable=True)
    optimizer = Run(capturable=True).train().optimizer
    optimizer.offload()
    for call in (optimizer.step, optimizer.offload, optimizer.reload):
        with pytest.raises(RuntimeError, match=rf"{call.__name__}\(\) .* CUDA graph"), Graph():
            call()
