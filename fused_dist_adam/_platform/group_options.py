"""The settings of a process group's backend, which torch shows only through private calls."""

from __future__ import annotations

from typing import Any

from torch.distributed import ProcessGroup


def inherited_options(parent: ProcessGroup) -> Any:
    """The `pg_options` that give a new group the stream priority and NCCL config of `parent`, or `None` without NCCL.

    `new_group` writes the new group's ranks and name into the object that it gets, so each group needs a new one. A
    whole copy would also carry over which communicator the parent was split from.
    """
    for device in parent._device_types:
        theirs: Any = getattr(parent._get_backend(device), "options", None)
        if hasattr(theirs, "is_high_priority_stream"):
            options = type(theirs)()
            for name in ("is_high_priority_stream", "config", "_timeout"):  # torch warns if the timeout differs
                if hasattr(theirs, name):
                    setattr(options, name, getattr(theirs, name))  # `config` is a C struct, so this copies it
            return options
    return None
