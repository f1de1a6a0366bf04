"""What the ranks tell each other at the end of a backward. It is one all-reduce of flags, between the hosts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..comm.hosts import Hosts
from ..errors import Problem

END_OF_BACKWARD = "the end of backward"


class Report(NamedTuple):
    """One rank's account of a round."""

    has_failed: bool
    problem: int
    model_communicates: bool
    missed: Sequence[bool]  # for each optimizer, whether it got gradients though it was not in the round
    used: Collection[int]  # the rows that had a gradient
    reached: Collection[int]  # those that got it in this very backward
    late: Collection[int]  # their gradient has missed its bucket
    wide: Collection[int]  # see Note [Narrow wire]
    kept: Collection[int]  # their sum from an earlier round is being added to


class Agreed(NamedTuple):
    """Each field holds what was true on any rank."""

    problem: int
    model_communicates: bool
    missed: list[int]
    used: set[int]
    reached: set[int]
    late: set[int]
    wide: set[int]


def exchange(hosts: Hosts, rows: int, mine: Report) -> Agreed:
    head = [mine.has_failed, mine.problem, mine.model_communicates, *mine.missed]
    values = np.zeros(len(head) + 6 * rows, np.int32)
    values[: len(head)], marks = head, values[len(head) :].reshape(6, rows)
    for mark, marked in zip(marks, mine[4:], strict=False):
        if marked:
            mark[list(marked)] = 1
    marks[5] = 1 - marks[4]
    hosts.maximum(values, END_OF_BACKWARD)

    has_failed, problem, model_communicates, *missed = values[: len(head)].tolist()
    if has_failed:
        problem = Problem.BACKWARD_FAILED.code()
    elif not problem and (uneven := marks[4] & marks[5]).any():
        problem = Problem.UNEVEN_ZEROING.code(int(uneven.argmax()))
    return Agreed(problem, bool(model_communicates), missed, *(set(mark.nonzero()[0].tolist()) for mark in marks[:4]))
