"""Saving and loading. docs/checkpoints.md defines the format."""
