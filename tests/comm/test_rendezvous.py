"""An exchange that a rank may give up is held for all ranks or for none, and leaves nothing behind."""

import random
import time
from unittest import mock

import pytest
import torch.distributed as dist

from fused_dist_adam.comm.rendezvous import Patience, Rendezvous
from fused_dist_adam.comm.topology import Topology
from tests.harness import rank


def connected(widest_axis):
    world = dist.group.WORLD
    with mock.patch("fused_dist_adam.comm.hosts._WIDEST_AXIS", widest_axis):
        return Rendezvous(Topology(world, None, world, None), 1, "a test")


@pytest.mark.parametrize("widest_axis", [4, 2])
def test_all_ranks_agree_on_whether_it_was_held(ranks, widest_axis):
    def script():
        rendezvous, draw, outcomes = connected(widest_axis), random.Random(rank()), []
        for turn in range(30):
            is_patient = turn % 3 == 0
            time.sleep(draw.choice([0, 0, 0.002]))
            seconds = 60 if is_patient else draw.choice([0, 0.001, 0.001, 60])
            have_all_come, numbers = rendezvous.attend([rank()], Patience(iter([seconds])))
            assert have_all_come or not is_patient
            outcomes.append(list(numbers) if have_all_come else None)
            rendezvous.catch_up(turn + 1)
        return outcomes

    first, *others = ranks(4).run(script)
    assert others == [first] * 3
    assert set(map(str, first)) <= {"[3]", "None"}


@pytest.mark.parametrize("widest_axis", [4, 2])
def test_nobody_waits_for_a_rank_that_has_left_or_finished(ranks, widest_axis):
    def script():
        rendezvous, never = connected(widest_axis), lambda: Patience(iter([1000]))
        outcomes = [rendezvous.attend([0], Patience(iter([0])))[0]] if rank() == 3 else []
        dist.barrier()
        outcomes += [rendezvous.attend([0], never())[0]] if rank() != 3 else []
        outcomes.append(rendezvous.attend([0], never())[0])
        if rank() == 1:
            rendezvous.finish()
        else:
            assert not any(rendezvous.attend([0], never())[0] for _ in range(2))
        rendezvous.catch_up(3)
        return [*outcomes, rendezvous.attend([0], never())[0]]

    assert ranks(4).run(script, timeout=60) == [[False, True, True]] * 4


def test_either_side_may_drop_it_while_an_exchange_is_unanswered(ranks):
    def script(who_drops):
        rendezvous = connected(2)
        if rank() == 0:
            assert not rendezvous.attend([0], Patience(iter([0])))[0]
        if rank() == who_drops:
            del rendezvous
        dist.barrier()
        return rank() != who_drops and rendezvous.attend([0], Patience(iter([0.2])))[0]

    for who_drops in (0, 1):
        assert ranks(2).run(script, who_drops, timeout=30) == [False, False]
