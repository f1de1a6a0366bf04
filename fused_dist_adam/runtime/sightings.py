"""Tells whether a backward has come from a forward that we did not see.

We see a call of a module, but not one of its methods, nor one from a compiled function (_platform/module_calls.py).
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from .buffer_slots import versions_of


class Sightings:
    """Of the forwards of one module. One forward may have several rounds, as that of a GAN's generator does."""

    def __init__(self) -> None:
        self._was_ever_called = False  # in training mode
        self._was_called_with_grad = False  # since the last round
        self._has_captured_broadcast = False  # likewise, in a CUDA graph
        self._versions: dict[int, int] = {}  # of the weights, at the round after the latest call with gradients

    def note_forward(self, has_grad: bool, is_training: bool, has_captured_broadcast: bool) -> None:
        self._was_ever_called |= is_training
        self._was_called_with_grad |= has_grad
        self._has_captured_broadcast |= has_captured_broadcast

    def note_weights(self, weights: Iterable[Tensor]) -> None:
        """Call this for all of a model's modules before `end_round`, since they may share weights."""
        if self._was_called_with_grad:
            self._versions = versions_of(weights)

    def end_round(
        self, trained: Iterable[Tensor], siblings: Iterable[Sightings], is_training: bool, is_captured: bool
    ) -> bool:
        """Returns whether we have missed a forward. `trained` are the module's weights that have got gradients."""
        was_called, has_broadcast = self._was_called_with_grad, self._has_captured_broadcast
        self._was_called_with_grad = self._has_captured_broadcast = False
        if was_called:
            return is_captured and not has_broadcast  # a replay calls no Python
        if versions := versions_of(trained):
            return not versions.items() <= {pair for each in siblings for pair in each._versions.items()}
        return is_training and not self._was_ever_called  # it may have no weights to tell by
