"""Divides a model's parameters between Muon and AdamW.

Muon suits a weight that maps one hidden state to another. A shape cannot tell that from a table of embeddings, so the
module decides. When in doubt a matrix goes to AdamW, which trains anything.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..errors import logger
from ..models import unwrapped

Head = nn.Module | Tensor | Iterable[nn.Module | Tensor]

_HEAD_NAMES = ("head", "heads", "lm_head", "output_layer", "unembed", "classifier", "score")
_LAST_LAYER_NAMES = ("fc", "output")
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_GROUPS: dict[str, dict[str, Any]] = {
    "Muon": {"use_muon": True},
    "Muon, flattened": {"use_muon": True, "extra_dims": "flatten"},
    "AdamW": {"use_muon": False},
    "AdamW without decay": {"use_muon": False, "weight_decay": 0.0},
}


def groups_of(model: nn.Module, head: Head | None, extra_dims: str | None) -> list[dict[str, Any]]:
    """Parameter groups for `MuonAdamW`, with names. None is empty."""
    (model,) = unwrapped([model])
    heads = _find_head(model) if head is None else _listed(model, head)
    places = _places(model)
    uses = Counter(id(param) for module in model.modules() for param in module.parameters(recurse=False))
    members: dict[str, list[tuple[str, Tensor]]] = {kind: [] for kind in _GROUPS}
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"parameter {name!r} is lazy; run one forward to materialize it before the optimizer")
        is_outer = id(param) in heads or uses[id(param)] > 1
        members[_kind(param, *places[id(param)], is_outer, extra_dims)].append((name, param))
    for kind, named in members.items():
        if named:
            logger.info("%s: %s", kind, ", ".join(name for name, _ in named))
    return [{"params": named, **_GROUPS[kind]} for kind, named in members.items() if named]


def divide(
    groups: Iterable[dict[str, Any]], model: nn.Module, head: Head | None, extra_dims: str | None
) -> list[dict[str, Any]]:
    """Cut a trainer's groups of bare parameters as `groups_of` would cut the model. Their own settings win."""
    kinds = [(kind, {id(param) for _, param in kind["params"]}) for kind in groups_of(model, head, extra_dims)]
    cut = (
        kind | group | {"params": [p for p in group["params"] if id(p) in ids]}
        for group in groups
        for kind, ids in kinds
    )
    return [group for group in cut if group["params"]]


def _places(model: nn.Module) -> dict[int, tuple[nn.Module, str]]:
    """Each parameter's layer and attribute, by its id. What a parametrization stores counts as the tensor it makes."""
    places = {
        id(param): (module, attribute)
        for module in model.modules()
        for attribute, param in module.named_parameters(recurse=False)
    }
    for module in filter(parametrize.is_parametrized, model.modules()):
        for attribute, originals in module.get_submodule("parametrizations").named_children():
            places |= dict.fromkeys(map(id, originals.parameters(recurse=False)), (module, attribute))
    return places


def _kind(param: Tensor, module: nn.Module, attribute: str, is_outer: bool, extra_dims: str | None) -> str:
    is_norm = isinstance(module, _NORMS) or type(module).__name__.endswith("Norm")  # it may have a row for each head
    if sum(size > 1 for size in param.shape) < 2 or is_norm or "bias" in attribute:
        return "AdamW without decay"
    if is_outer or isinstance(module, _TABLES) or "Embed" in type(module).__name__ or not param.is_floating_point():
        return "AdamW"
    if isinstance(module, _CONVOLUTIONS):  # the rows of a grouped one read different inputs
        return "Muon, flattened" if module.groups == 1 else "AdamW"
    if param.ndim == 2:  # a bare parameter is most often a table of positions
        return "Muon" if "weight" in attribute else "AdamW"
    if len(param) == 1 or (extra_dims is None and not param.requires_grad):
        return "AdamW"
    return "Muon"  # which asks for `extra_dims`, if it has none


def _find_head(model: nn.Module) -> set[int]:
    """The ids of its parameters."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    children = dict(model.named_children())
    sure = _ids([_declared_head(model), *map(children.get, _HEAD_NAMES)])
    # The heads of models inside it go to AdamW too, but need not be its own.
    inner = _ids(each for part in model.modules() for each in (_declared_head(part), getattr(part, "lm_head", None)))
    # A hidden layer may have one of these names, or a vocabulary's width. So they count only for the last.
    tables = [module for module in model.modules() if isinstance(module, _TABLES)]
    vocabularies = {table.num_embeddings for table in tables} - {table.embedding_dim for table in tables}
    likely = [*map(children.get, _LAST_LAYER_NAMES), *(each for each in layers if each.out_features in vocabularies)]
    end = _ids(layers[-1:])
    sure |= _ids(each for each in likely if end <= _ids([each]))
    if not sure and not end & inner:
        last = next((name for name, module in model.named_modules() if layers and module is layers[-1]), None)
        example = f', such as head=model.get_submodule("{last}")' if last else ""
        raise ValueError(
            f"MuonAdamW cannot find the output layer of this {type(model).__name__}, which must go to AdamW. Pass it "
            f"as head={example}; or head=() if the model has none, or uses its embedding for it"
        )
    return sure | inner


def _declared_head(module: nn.Module) -> object:
    """Hugging Face's models name theirs."""
    return ask() if callable(ask := getattr(module, "get_output_embeddings", None)) else None


def _ids(modules: Iterable[object]) -> set[int]:
    """Of the parameters of those that are modules."""
    return {id(param) for module in modules if isinstance(module, nn.Module) for param in module.parameters()}


def _listed(model: nn.Module, head: Head) -> set[int]:
    given = list(head) if isinstance(head, Iterable) and not isinstance(head, nn.Module | Tensor | str) else [head]
    ours, heads = set(map(id, model.parameters())), set()
    for each in given:
        if not isinstance(each, nn.Module | Tensor):
            raise TypeError(f"head= takes modules or parameters of the model, not a {type(each).__name__}")
        ids = set(map(id, each.parameters())) if isinstance(each, nn.Module) else {id(each)}
        if not ids or not ids <= ours:
            raise ValueError(f"head= has a {type(each).__name__} that holds none of the model's parameters, or others")
        heads |= ids
    return heads
