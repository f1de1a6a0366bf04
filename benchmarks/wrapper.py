"""Under a kept DDP wrapper: the memory and traffic of each set-up, and the step of Hugging Face's Trainer."""

from __future__ import annotations

import functools
import gc
import itertools
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam

from .common import Job, Report, Timing, parse_arguments, peak_bytes, require_agreement, reset_peak
from .gpt2 import GPT2, TINY, Shape
from .step import LOSS_TOLERANCE
from .trainers import LR, MAX_NORM

SHAPE = Shape(8, 704, 8192)  # that of step.py
RANKS, TOKENS = 2, 32
_WARM_UP = 3  # steps


class SetUp(NamedTuple):
    options: dict[str, Any] | None  # `None` stands for torch's fused AdamW
    bucket_view: bool = False
    passes: int = 1  # all but the last run under the wrapper's no_sync()


TORCH, KEPT, TAKEN = "torch's fused AdamW", 'Ours, `"auto"`', 'Ours, `"sharded"`'
SET_UPS = {
    TORCH: SetUp(None),
    KEPT: SetUp({}),
    f"{KEPT}, bucket view": SetUp({}, bucket_view=True),
    TAKEN: SetUp({"grad_mode": "sharded"}),
    f"{TAKEN}, accumulating": SetUp({"grad_mode": "sharded"}, passes=2),
    f"{TAKEN}, `shard_accumulation`": SetUp({"grad_mode": "sharded", "shard_accumulation": True}, passes=2),
}


class Footprint:
    """A bare loop around a wrapper."""

    def measure(self, name: str, shape: Shape) -> dict[str, float]:
        self._train(SET_UPS[name], TINY)  # loads the code, which is no part of the figure
        gc.collect()
        return {title: nbytes / shape.parameters for title, nbytes in self._train(SET_UPS[name], shape).items()}

    def _train(self, set_up: SetUp, shape: Shape) -> dict[str, int]:
        reset_peak()
        floor = peak_bytes() + 4 * shape.parameters
        torch.manual_seed(0)
        model = DistributedDataParallel(GPT2(shape), gradient_as_bucket_view=set_up.bucket_view)
        if set_up.options is None:
            optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
        else:
            optimizer = fused_dist_adam.AdamW(model.parameters(), LR, **set_up.options)

        def step(after_backward: Callable[[], object] = lambda: None) -> None:
            for left in reversed(range(set_up.passes)):
                with model.no_sync() if left else nullcontext():
                    model(_rows(shape, RANKS)[dist.get_rank()][None]).backward()
                after_backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()

        step()
        reset_peak()  # the peak is that of training, and not of building
        for _ in range(_WARM_UP):
            step()
        peak, held, written = peak_bytes(), [], _bytes_written()
        step(lambda: held.append(reset_peak() or peak_bytes()))
        dist.barrier()
        return {"Held after backward": max(held) - floor, "Peak": peak - floor, "Sent": _bytes_written() - written}


class UnderTrainer:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def train(self, name: str, steps: int) -> tuple[list[float], float]:
        """A whole run from a new model. Returns the seconds of each step after warm-up, and the mean loss."""
        from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

        from fused_dist_adam.integrations.huggingface import ShardedTrainer

        ends: list[float] = []

        class Clock(TrainerCallback):
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                ends.append(time.perf_counter())

        gc.collect()
        torch.manual_seed(0)
        options = SET_UPS[name].options
        kind = Trainer if options is None else functools.partial(ShardedTrainer, optimizer_options=options)
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                use_cpu=True,
                optim="adamw_torch_fused",
                learning_rate=LR,
                max_grad_norm=MAX_NORM,
                max_steps=_WARM_UP + steps,
                per_device_train_batch_size=1,
                ddp_find_unused_parameters=False,
                save_strategy="no",
                disable_tqdm=True,
            )
            rows = [{"tokens": row} for row in _rows(self._shape, 4 * RANKS)]
            trainer = kind(_WithLoss(self._shape), arguments, train_dataset=rows, callbacks=[Clock()])
            trainer.remove_callback(PrinterCallback)
            loss = trainer.train().training_loss
        if not isinstance(trainer.model_wrapped, DistributedDataParallel):
            raise RuntimeError("Trainer did not wrap the model, so the ranks trained apart")
        return [end - start for start, end in itertools.pairwise(ends[_WARM_UP - 1 :])], loss


class _WithLoss(GPT2):
    def forward(self, tokens: Tensor) -> Any:
        return {"loss": super().forward(tokens)}


def _rows(shape: Shape, count: int) -> Tensor:
    return torch.randint(shape.vocabulary, (count, TOKENS + 1), generator=torch.Generator().manual_seed(0))


def _bytes_written() -> int:
    """By this process, which writes only to gloo's sockets."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def footprint(name: str, shape: Shape, fresh: bool = True) -> dict[str, float]:
    with Job(Footprint, ranks=RANKS, env={"FUSED_DIST_ADAM_TRANSPORT": "gloo"}, fresh=fresh) as job:
        figures = job.call("measure", name, shape)
    return {title: max(each[title] for each in figures) for title in figures[0]}


def time_trainers(shape: Shape, runs: int, steps: int, tiny: bool) -> dict[str, Timing]:
    contestants = {name: (name, "auto") for name in (TORCH, KEPT, TAKEN)} | {f"{TAKEN}, gloo only": (TAKEN, "gloo")}
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "HF_HUB_OFFLINE": "1"}  # the group exists already
    seconds: dict[str, list[float]] = {label: [] for label in contestants if not tiny or label in (TORCH, TAKEN)}
    with ExitStack() as stack:
        jobs: dict[str, Job] = {}
        for label in seconds:
            env = launcher | {"FUSED_DIST_ADAM_TRANSPORT": contestants[label][1]}
            shared = jobs.get(TORCH) if tiny else None  # importing transformers takes longer than a tiny run
            jobs[label] = shared or stack.enter_context(Job(UnderTrainer, shape, ranks=RANKS, env=env, fresh=not tiny))
        for _ in range(runs):
            results = {label: job.call("train", contestants[label][0], steps) for label, job in jobs.items()}
            require_agreement("losses", {label: ranks[0][1] for label, ranks in results.items()}, LOSS_TOLERANCE)
            for label, ranks in results.items():
                seconds[label] += map(max, *(times for times, _ in ranks))
    return {label: Timing.of(samples) for label, samples in seconds.items()}


def run(device: str, tiny: bool) -> list[Report]:
    if device != "cpu":
        raise ValueError("this benchmark reads a process's own size and sockets; pass --device cpu")
    shape, runs, steps = (TINY, 1, 2) if tiny else (SHAPE, 3, 8)
    rows = [{"Set-up": name, **footprint(name, shape, not tiny)} for name in ((KEPT, TAKEN) if tiny else SET_UPS)]
    subject = f"{shape}, fp32, {RANKS} ranks of one thread, {TOKENS} tokens a rank"
    caption = f"Bytes a parameter on the larger rank: beyond the weights, and sent in a step. {subject}."
    sizes = Report("wrapper", caption, rows).show()
    timings = time_trainers(shape, runs, steps, tiny)
    rows = [
        {"Optimizer": label, "ms": timing, "Speed over torch's": timings[TORCH].median / timing.median}
        for label, timing in timings.items()
    ]
    return [sizes, Report("wrapper-trainer", f"A step of `Trainer`, {runs} runs of {steps}. {subject}.", rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
