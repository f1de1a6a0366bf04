"""The demo's bf16 loss, with the upcast of the logits to fp32 inside the compiled region and outside it."""

from __future__ import annotations

import functools
from contextlib import ExitStack

import torch

from .common import Job, Report, interleave, parse_arguments, peak_bytes, require_agreement, reset_peak, timed

INSIDE, OUTSIDE, EAGER = "Compiled, upcast inside", "Compiled, upcast outside", "Not compiled"
_CONTEXT = 64


class Subject:
    def __init__(self, variant: str, tokens: int, width: int, vocabulary: int, device: str, compiler: str) -> None:
        from examples.train_gpt import GPT, summed_loss

        torch.manual_seed(0)
        self._device = device
        self._model = GPT(1, width, _CONTEXT, vocabulary).to(device, torch.bfloat16)
        self._batch = torch.randint(vocabulary, (tokens // _CONTEXT, _CONTEXT + 1), device=device)
        self._forward = torch.compile(self._model, backend=compiler) if variant == OUTSIDE else self._model
        self._loss = torch.compile(summed_loss, backend=compiler) if variant == INSIDE else summed_loss

    def mean_loss(self) -> float:
        self._model.zero_grad()
        loss = self._loss(self._forward, self._batch) / self._batch[:, 1:].numel()
        loss.backward()
        return loss.item()

    def seconds(self) -> float:
        return timed(self.mean_loss, self._device)

    def growth(self) -> int:
        reset_peak(self._device)
        before = peak_bytes(self._device)
        self.mean_loss()
        return peak_bytes(self._device) - before


def run(device: str, tiny: bool) -> list[Report]:
    tokens, width, vocabulary = (64, 32, 64) if tiny else (256, 32, 32768) if device == "cpu" else (8192, 512, 32768)
    compiler, rounds = ("aot_eager", 2) if tiny else ("inductor", 3 if device == "cpu" else 21)
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                Job(Subject, name, tokens, width, vocabulary, device, compiler, ranks=1, device=device, fresh=not tiny)
            )
            for name in (INSIDE, OUTSIDE, EAGER)
        }
        require_agreement("losses", {name: job.call("mean_loss") for name, job in jobs.items()}, 1e-2)
        timings = interleave({name: functools.partial(job.slowest, "seconds") for name, job in jobs.items()}, rounds, 0)
        rows = [
            {"Loss": name, "ms": timings[name], "MB that a pass adds": round(job.call("growth")[0] / 1e6)}
            for name, job in jobs.items()
        ]
    caption = f"One layer of width {width}, vocabulary {vocabulary:,}, {tokens:,} tokens, one thread, {rounds} rounds."
    return [Report("loss", caption, rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
