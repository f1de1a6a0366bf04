"""Saving and loading. docs/checkpoints.md defines the format."""

from .methods import CheckpointedAdam

__all__ = ["CheckpointedAdam"]
