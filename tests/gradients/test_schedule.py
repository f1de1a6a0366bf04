"""The schedule and the backlog, played for 64 ranks that each see another backward."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from fused_dist_adam.plan.planned import Planner
from fused_dist_adam.plan.schedule import Backlog, Schedule

RANKS = 64
SIZES = st.lists(st.integers(1, 4), min_size=1, max_size=8)


def new_schedule(sizes):
    schedule, start = Schedule(), 0
    for size in sizes:
        schedule.add_bucket(list(range(start, start + size)), is_split=False)
        start += size
    return schedule


def play(schedule, arrivals, reachable):
    """Returns each launch with the number of gradients before it, or None for one at the end of backward."""
    schedule.begin()
    launches = []
    for count, row in enumerate(arrivals, 1):
        if schedule.arrive(row):
            launches += [(bucket, may_wait, count) for bucket, may_wait in schedule.release(reachable.__contains__)]
    return launches + [(bucket, True, None) for bucket in schedule.rest()]


@settings(max_examples=40)
@given(SIZES, st.integers(0, 2**32), st.booleans())
def test_all_ranks_launch_in_one_order_and_no_gradient_is_lost(sizes, seed, counts_arrivals):
    draw, rows = random.Random(seed), range(sum(sizes))
    bucket_of = [bucket for bucket, size in enumerate(sizes) for _ in range(size)]
    schedules = [new_schedule(sizes) for _ in range(RANKS)]
    for number in range(5):
        awake, orders, used = draw.sample(rows, draw.randint(1, len(rows))), set(), set()
        for schedule in schedules:
            arrivals = draw.choices(awake, k=draw.randint(1, 2 * len(awake)))  # some twice, and some never
            schedule.counts_arrivals = counts_arrivals
            launches = play(schedule, arrivals, set(draw.sample(rows, draw.randint(0, len(rows)))))  # a poor oracle
            orders.add(tuple(bucket for bucket, _, _ in launches))
            after = {bucket: len(arrivals) if count is None else count for bucket, _, count in launches}
            missed = {row for index, row in enumerate(arrivals) if index >= after.get(bucket_of[row], 0)}
            assert schedule.late == missed
            used.update(arrivals)
        (order,) = orders
        assert len(set(order)) == len(order)
        agreed = schedules[0].order_of_filling()
        assert sorted(agreed) == list(range(len(sizes)))
        for schedule in schedules:
            if number == 0:
                schedule.reorder(agreed)
            schedule.conclude(used, (), for_good=False)


@given(SIZES, st.data())
def test_a_bucket_is_launched_with_the_last_gradient_that_it_and_those_before_it_need(sizes, data):
    arrivals = data.draw(st.lists(st.sampled_from(range(sum(sizes))), min_size=1, unique=True))
    launches = play(new_schedule(sizes), arrivals, set(arrivals))
    for bucket, _, count in launches:
        needed = [index + 1 for index, row in enumerate(arrivals) if row < sum(sizes[: bucket + 1])]
        assert count == max(needed, default=1)


def through_planner(planner, schedule, arrivals, reachable, may_plan):
    schedule.begin()
    planner.begin(lambda rows: [row in reachable for row in rows], may_plan)
    launches = [list(planner.arrive(row)) for row in arrivals]
    rest, was_planned = planner.finish()
    outcome = launches, list(rest), set(schedule.late), list(schedule.arrivals)
    schedule.conclude(arrivals, (), for_good=False)
    return outcome, was_planned


@given(SIZES, st.integers(0, 2**32), st.booleans())
def test_a_plan_launches_as_the_schedule_would_wherever_a_backward_leaves_it(sizes, seed, counts_arrivals):
    draw, rows = random.Random(seed), range(sum(sizes))
    schedules = [new_schedule(sizes), new_schedule(sizes)]
    planners = [Planner(schedule) for schedule in schedules]
    arrivals = draw.sample(rows, len(rows))
    for schedule in schedules:
        schedule.counts_arrivals = counts_arrivals
    for _ in range(6):
        same_until = draw.randint(1, len(arrivals))
        arrivals = arrivals[:same_until] + draw.choices(rows, k=draw.randint(0, 3))
        reachable = set(arrivals) ^ set(draw.sample(rows, draw.randint(0, 1)))  # autograd's answer may be wrong
        for repeat in range(4):
            (planned, was_planned), (general, _) = (
                through_planner(planner, schedule, arrivals, reachable, may_plan)
                for planner, schedule, may_plan in zip(planners, schedules, (True, False), strict=True)
            )
            assert planned == general
            assert was_planned or not repeat or reachable != set(arrivals)


def test_a_rank_that_skips_a_branch_does_not_wait_for_the_buckets_behind_it():
    launches = play(new_schedule([1, 1, 1, 1]), [0, 3], {0, 3})
    assert launches == [(0, True, 1), (1, True, 1), (2, False, 1), (3, True, 2)]


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=30), st.integers(1, 4))
def test_a_rank_waits_only_for_messages_that_every_peer_has_launched_by_then(buckets, depth):
    patient, ahead = Backlog(depth), Backlog(depth)
    added = by_patient = by_ahead = 0
    for messages, may_wait in buckets:
        patient.limit = ahead.limit = max(patient.limit, messages)
        added += messages
        by_patient += patient.add(messages, may_wait=True)
        count = ahead.add(messages, may_wait)
        by_ahead += count
        assert added - patient.limit <= by_patient <= by_ahead <= added
        assert by_ahead == added if not may_wait else not count or by_ahead == by_patient
