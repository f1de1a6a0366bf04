"""The whole optimizer against torch's AdamW. Every rank of the default group, if there is one, runs each check."""

import contextlib
import copy
import functools
import gc

import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import DistributedFusedAdam

SETTINGS = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
MAX_NORM = 0.05  # low enough to clip every step


def _rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Run:
    """A model and our optimizer, followed by AdamW on fp32 weights, which computes every rank's gradient itself."""

    def __init__(self, device, backend, dtype=torch.float32, **options):
        self.device, self.dtype = device, dtype
        self.model = self.new_model(device, dtype)
        self.width = self.model[0].in_features
        self._shadow = copy.deepcopy(self.model)
        self._masters = [param.detach().float().clone() for param in self.model.parameters()]
        self.reference = torch.optim.AdamW(self._masters, **SETTINGS)
        self.options = {**SETTINGS, "backend": backend, "bucket_cap_mb": self.width**2 * 3 / 2**20, **options}
        self.optimizer = DistributedFusedAdam(self.model.parameters(), **self.options)

    @staticmethod
    def new_model(device, dtype):
        width = 1021 if device.type == "cuda" else 61  # on a GPU, large enough that a missing wait can lose a race
        torch.manual_seed(0)
        layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh())]
        return nn.Sequential(*layers).to(device, dtype)

    def layers_used(self, model, index, rank):
        """The part of `model` through which that rank sends that batch."""
        return model

    def batch(self, index, rank=None):
        generator = torch.Generator().manual_seed(1000 * index + (_rank_and_size()[0] if rank is None else rank))
        return torch.randn(8, self.width, generator=generator).to(self.device, self.dtype)

    @staticmethod
    def loss(model, batch):
        return (model(batch) - batch).float().square().sum(dim=1).mean()

    def step(self, batch, model=None):
        self.loss(model or self.model, batch).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def follow(self, *indices):
        """Step the reference, before our step: its gradients are taken at our weights, so errors do not compound."""
        self._shadow.load_state_dict(self.model.state_dict())
        size = _rank_and_size()[1]
        losses = [
            self.loss(self.layers_used(self._shadow, index, rank), self.batch(index, rank))
            for index in indices
            for rank in range(size)
        ]
        grads = [torch.autograd.grad(loss, list(self._shadow.parameters()), materialize_grads=True) for loss in losses]
        for master, *parts in zip(self._masters, *grads, strict=True):
            master.grad = sum(part.float() for part in parts) / size
        torch.nn.utils.clip_grad_norm_(self._masters, MAX_NORM)
        self.reference.step()

    def compare(self):
        self.optimizer.param_sync()
        # A step moves a weight by up to lr. On its own, torch clips 16-bit gradients in their own precision.
        eps = torch.finfo(self.dtype).eps
        for param, master in zip(self.model.parameters(), self._masters, strict=True):
            torch.testing.assert_close(param.float(), master, rtol=eps, atol=SETTINGS["lr"] * max(1e-3, 4 * eps))
            if dist.is_initialized():
                first = param.detach().float().clone()
                dist.broadcast(first, 0)
                assert torch.equal(first, param.float()), "the ranks have different weights"

    def train(self, indices, model=None):
        for index in indices:
            self.follow(index)
            self.step(self.batch(index), model)
        self.compare()


def _delay(device):
    """Hold up the current stream for about 10 ms, so that whatever fails to wait for it runs too early."""
    if device.type == "cuda":
        torch.cuda._sleep(20_000_000)


def fp32(device, backend):
    run = Run(device, backend)
    run.train(range(4))
    assert run.optimizer.backend == backend


def bf16(device, backend):
    Run(device, backend, torch.bfloat16).train(range(4))


def fp16(device, backend):
    Run(device, backend, torch.float16).train(range(4))


def replicated_state(device, backend):
    size = _rank_and_size()[1]
    Run(device, backend, distributed_size=size // 2 if size % 2 == 0 else 1).train(range(3))


def full_gradients(device, backend):
    Run(device, backend, grad_mode="full").train(range(3))


def under_ddp(device, backend):
    run = Run(device, backend)
    run.train(range(3), nn.parallel.DistributedDataParallel(run.model))


def gathers_overlap_forward(device, backend):
    run = Run(device, backend, overlap_param_sync=True)
    run.optimizer.attach(run.model)
    plain, gathers = Run(device, backend), run.optimizer._engine.gathers
    if _rank_and_size()[0] == 0:
        start = gathers.start
        gathers.start = lambda *arguments: (_delay(device), start(*arguments))
    for batch in list(map(run.batch, range(4))):
        run.step(batch)  # following it would wait for the gathers
    plain.train(range(4))
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def accumulation(device, backend):
    run = Run(device, backend)
    for index in (0, 2, 4):
        run.follow(index, index + 1)
        with run.optimizer.no_sync():
            run.loss(run.model, run.batch(index)).backward()
        run.step(run.batch(index + 1))
    run.compare()


def forward_on_two_streams(device, backend):
    run, module = Run(device, backend), torch.get_device_module(device)
    main, side = module.current_stream(), module.Stream()

    def model(batch):
        hidden = run.model[:2](batch)
        side.wait_stream(main)
        with module.stream(side):
            output = run.model[2:](hidden)
        output.register_hook(lambda grad: _delay(device))  # it runs on the side stream
        main.wait_stream(side)
        if device.type == "cuda":
            hidden.record_stream(side)
            output.record_stream(main)
        return output

    run.train(range(3), model)


def ranks_that_disagree(device, backend):
    """With a tensor lr on a GPU, the step is skipped on the device, and a later one raises."""
    run = Run(device, backend)
    run.train(range(1))
    run.loss(run.model, run.batch(1)).backward()
    for kind in (float, functools.partial(torch.tensor, device=device)):
        run.optimizer.param_groups[0]["lr"] = kind(SETTINGS["lr"] * (1 + _rank_and_size()[0]))
        try:
            run.optimizer.step()
            torch.get_device_module(device).synchronize()
            run.optimizer.step()
        except RuntimeError as error:
            assert "ranks disagree" in str(error), error
        else:
            raise AssertionError("the ranks stepped with different learning rates")
        run.compare()


def _scaled_step(run, scaler, batch, factor):
    scaler.scale(run.loss(run.model, batch) * factor).backward()
    scaler.unscale_(run.optimizer)
    torch.nn.utils.clip_grad_norm_(run.model.parameters(), MAX_NORM)
    scaler.step(run.optimizer)
    scaler.update()
    run.optimizer.zero_grad()


def _overflow_on_first_rank():
    return torch.inf if _rank_and_size()[0] == 0 else 1.0


def overflow_skips_a_step(device, backend):
    run, scaler = Run(device, backend), torch.amp.GradScaler(device.type, init_scale=1024.0)
    for index in range(4):
        if index != 1:
            run.follow(index)
        _scaled_step(run, scaler, run.batch(index), _overflow_on_first_rank() if index == 1 else 1.0)
    run.compare()
    assert scaler.get_scale() == 512


def resuming(device, backend):
    run = Run(device, backend, torch.bfloat16)
    run.train(range(2))
    saved = copy.deepcopy(run.optimizer.state_dict())
    run.model = copy.deepcopy(run.model)
    run.optimizer = DistributedFusedAdam(run.model.parameters(), **run.options)
    run.optimizer.load_state_dict(saved)
    run.train(range(2, 4))


@contextlib.contextmanager
def _host_may_not_wait(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def no_host_sync(device, backend):
    for options in ({}, {"dtype": torch.bfloat16}, {"grad_mode": "full"}, {"static_graph": True}):
        run = Run(device, backend, **options)
        run.train(range(3))
        for index in (3, 4):
            for optimizer in (run.optimizer, run.reference):
                optimizer.param_groups[0]["lr"] *= 0.5
            run.follow(index)
            batch = run.batch(index)
            with _host_may_not_wait(device):
                run.step(batch)
        run.compare()


def host_runs_ahead(device, backend):
    """The host gets through a whole step while the GPU is still busy with what came before it."""
    run = Run(device, backend)
    run.train(range(3))
    run.follow(3)
    batch = run.batch(3)
    for _ in range(100):
        _delay(device)
    earlier = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
    run.step(batch)
    assert earlier is None or not earlier.query(), "the host has waited for the GPU"
    run.compare()


def _captured(device, function):
    """Return a function that replays `function`, which recording it does not run. On a CPU that is `function`."""
    if device.type != "cuda":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        function()
    return graph.replay


def graph_capture(device, backend):
    """Replays follow a tensor lr and the step count, and skip an overflow."""
    # The default stream cannot be captured, and autograd remembers the stream on which it first saw a parameter.
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext():
        lr = torch.tensor(SETTINGS["lr"], device=device)
        run = Run(device, backend, capturable=True, lr=lr)
        scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
        batch, factor = run.batch(0), torch.ones((), device=device)
        replay = functools.partial(_scaled_step, run, scaler, batch, factor)
        for index in range(7):
            if index == 3:
                replay = _captured(device, replay)
            lr.mul_(0.75)
            run.reference.param_groups[0]["lr"] *= 0.75
            if index != 4:
                run.follow(index)
            batch.copy_(run.batch(index))
            factor.fill_(_overflow_on_first_rank() if index == 4 else 1.0)
            replay()
        run.compare()
        assert scaler.get_scale() == 512
    del replay
    gc.collect()  # NCCL cannot shut down while a graph holds its collectives


def captured_backward(device, backend):
    """Two replays accumulate for each eager step."""
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext():
        run = Run(device, backend, static_graph=True)
        batch = run.batch(0)

        def replay():
            run.loss(run.model, batch).backward()

        for step in range(5):
            if step == 2:
                replay = _captured(device, replay)
            run.follow(2 * step, 2 * step + 1)
            for index in (2 * step, 2 * step + 1):
                batch.copy_(run.batch(index))
                replay()
            torch.nn.utils.clip_grad_norm_(run.model.parameters(), MAX_NORM)
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=False)
        run.compare()
    del replay
    gc.collect()


ANYWHERE = [fp32, bf16, fp16, accumulation, overflow_skips_a_step, resuming]
IN_A_GROUP = [replicated_state, full_gradients, under_ddp, gathers_overlap_forward, forward_on_two_streams]
WITH_PEERS = [ranks_that_disagree]
# Gloo copies through the host.
WITHOUT_GLOO = [no_host_sync, host_runs_ahead, graph_capture, captured_backward]
