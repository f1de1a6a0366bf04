"""Mistakes that only the whole model reveals, such as a buffer that differs between the ranks.

DDP's guarantees cover a whole model, and ours only the optimizer's parameters. These checks warn about the rest.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._platform import torch_private
from .._platform.cuda import is_asynchronous
from ..comm.topology import Topology
from ..errors import Warnings, warn_caller
from ..models import Models
from ..runtime.coordinator import is_reduced
from ..state.param_info import ParamInfo

_SAMPLE = 8  # elements of a tensor that are compared


class ModelChecks:
    def __init__(self, models: Models) -> None:
        self.models = models
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._unequal: dict[str, weakref.ref[Tensor]] = {}  # tensors of the models that we do not broadcast
        self._overwritten: str | None = None  # a parameter of ours that differed between the ranks
        self._warnings = Warnings()

    def compare(
        self, everyone: Topology, infos: Sequence[ParamInfo], wrappers: Sequence[DistributedDataParallel]
    ) -> None:
        """Call this on all ranks before the first rank's weights are broadcast."""
        params = [info.param for info in infos]
        ours = set(map(id, params))
        models: Sequence[nn.Module] = wrappers or self.models.roots(params)
        tensors = sorted(_named_tensors(models), key=lambda item: item[0])
        name_of = {id(tensor): name for name, tensor in tensors}
        names = [info.name or name_of.get(id(info.param), "") for info in infos]
        others = {name: tensor for name, tensor in tensors if id(tensor) not in ours}
        mine = (
            names,
            _samples(params),
            dict(zip(others, _samples([*others.values()]), strict=True)),
        )
        first = everyone.broadcast_object(mine)
        with everyone.raising_together():
            _check_order(names, first[0], must_match=bool(wrappers))
        unequal = {name for name, sample in mine[2].items() if first[2].get(name, sample) != sample}
        self._unequal |= {name: weakref.ref(others[name]) for name in unequal}
        self._roots.update(models)
        for info, sample, theirs in zip(infos, mine[1], first[1], strict=True):
            if sample != theirs:
                self._overwritten = info.label
                if id(info.param) not in name_of:
                    self._warn_of_overwriting()
                    break
        if any(is_asynchronous(info.device) for info in infos):
            self._warn_of_moving_on_a_gpu(models, params)

    def warn_without_ddp(self) -> None:
        """Call this at a step whose gradients we have reduced ourselves, and so no wrapper has."""
        for name, tensor in _named_tensors(self._roots):
            if tensor.is_leaf and tensor.grad is not None and not is_reduced(tensor):
                warn_caller(
                    f"{name} has a gradient, but is not a parameter of this optimizer, which reduces only its own. If "
                    "another optimizer updates it, the ranks drift apart: list it in also_reduce, or wrap the model "
                    "in DistributedDataParallel. If none does, freeze it. If it has replaced one of this optimizer's, "
                    "as fully_shard() does, it is not trained: build the optimizer afterwards"
                )
                break
        for name, reference in self._unequal.items():
            if (unequal := reference()) is not None and not is_reduced(unequal):
                warn_caller(
                    f"{name} differed between the ranks when the optimizer was built, and only the optimizer's own "
                    "parameters are broadcast. Build the model from the same seed or file on all ranks"
                )
                break
        # Beside a wrapper, a parameter that it does not cover is probably meant to differ between the ranks.
        if self._overwritten is not None and self.models.script_uses_ddp(self._roots):
            self._warn_of_overwriting()
        self._roots, self._unequal, self._overwritten = weakref.WeakSet(), {}, None

    def _warn_of_moving_on_a_gpu(self, models: Sequence[nn.Module], params: Sequence[Tensor]) -> None:
        """The weights are about to move into buckets, but cuDNN's RNNs depend on their addresses."""
        ours = set(map(id, params))
        rnns = (module for model in models for module in model.modules() if isinstance(module, nn.RNNBase))
        if any(id(param) in ours and param.requires_grad for rnn in rnns for param in rnn.parameters()):
            self._warnings.once(
                "cuDNN wants the weights of an RNN, LSTM or GRU in one block, but this optimizer keeps them in its "
                "buckets. Results are right, but each forward copies them, and flatten_parameters() only adds a copy "
                "back in step(). To avoid that, wrap the model in DistributedDataParallel and give those weights to "
                "a torch.optim optimizer"
            )

    def _warn_of_overwriting(self) -> None:
        warn_caller(
            f"{self._overwritten} differed between the ranks. It now has the first rank's values, and its gradients "
            "are averaged. To optimize it on each rank apart, use torch.optim, or a process_group of that rank alone"
        )
        self._overwritten = None


def _check_order(names: list[str], first: list[str], must_match: bool) -> None:
    """Parameters pair up by position, and shapes alone do not tell two layers apart."""
    if names != first and (must_match or sorted(names) == sorted(first)):
        ours, theirs = next(pair for pair in zip(names, first, strict=True) if pair[0] != pair[1])
        raise ValueError(
            f"the optimizer got {ours!r} where the first rank's got {theirs!r}. Pass the same parameters in the same "
            "order on all ranks; a set has a different order in each process"
        )


def _named_tensors(models: Sequence[nn.Module] | weakref.WeakSet[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    for model in models:
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            yield f"{type(model).__name__}.{name}", tensor


def _samples(tensors: Sequence[Tensor]) -> list[bytes]:
    """A few elements from the middle of each tensor, where that is cheap."""
    samples = []
    for tensor in map(torch_private.local_tensor, tensors):
        readable = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if readable and not tensor.is_meta and not tensor.is_quantized and tensor.is_contiguous():
            part = tensor.detach().view(-1)[tensor.numel() // 2 :][:_SAMPLE]
            samples.append(repr(part.tolist()).encode())
        else:
            samples.append(b"")
    return samples
