"""What we keep about each process group that we use, so that a launch needs only one look-up."""

from __future__ import annotations

import weakref

import torch
from torch.distributed import ProcessGroup

from .._platform import process_groups, torch_private
from .progress import Progress


class SharedTimeout:
    """The timeout of a script's group, which the groups that we have made from it follow."""

    def __init__(self, source: ProcessGroup) -> None:
        self.options = process_groups.options_of(source)
        self.value = self.options._timeout
        self.followers: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()

    def spread(self) -> None:
        value = self.options._timeout
        for group in self.followers:
            process_groups.set_timeout(group, value)
        self.value = value


class Notes:
    def __init__(self, group: ProcessGroup) -> None:
        self.blocks_host = torch_private.backend_for(group, torch.device("cpu")) == "gloo"  # for a CPU tensor
        self.name = process_groups.name_of(group)
        self.parent: Notes | None = None  # of the group that we made this one from
        self.timeout: SharedTimeout | None = None
        self.progress: Progress | None = None  # while a watch for stalls covers the group
        self.launches = 0  # of collectives whose wait does not block the host
        self.operation = ""  # the latest of those
        self.messages = 0  # sends and receives
        self.has_failed = False


_notes: dict[int, Notes] = {}  # by the id of a group


def notes_on(group: ProcessGroup) -> Notes:
    """Every launch calls this first, so it also passes on a timeout that the script has changed."""
    try:
        notes = _notes[id(group)]
    except KeyError:
        weakref.finalize(group, _notes.pop, id(group), None).atexit = False
        notes = _notes.setdefault(id(group), Notes(group))
    if (timeout := notes.timeout) is not None and timeout.options._timeout != timeout.value:
        timeout.spread()
    return notes


def progress_on(group: ProcessGroup) -> Progress | None:
    """Where to note a wait on `group`, if a watch for stalls covers it or its parent."""
    notes = notes_on(group)
    return notes.progress or (notes.parent.progress if notes.parent else None)


def follow(group: ProcessGroup, parent: ProcessGroup) -> None:
    """Call this once, after making `group` for some or all ranks of `parent`. Torch need not know the new group.

    From then on it has the timeout of `parent`, also one that the script sets later, and a long wait on it is reported
    like one on `parent`.
    """
    notes = notes_on(group)
    notes.parent = theirs = notes_on(parent)
    if process_groups.options_of(parent) is not None:
        notes.timeout = theirs.timeout = theirs.timeout or SharedTimeout(parent)
        theirs.timeout.followers.add(group)
    process_groups.set_timeout(group, process_groups.timeout_of(parent))
