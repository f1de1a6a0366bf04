"""The transports on real ranks, against sums that every rank can work out for itself."""

import os
import random
import resource
import signal
import stat
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fused_dist_adam.comm.topology import Topology
from fused_dist_adam.comm.transport import Contents, Region, open_transport, shared
from tests.ranks import Ranks

VARIABLE = "FUSED_DIST_ADAM_TRANSPORT"
CPU = torch.device("cpu")


def opened(choice="auto", group=None, everyone=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, choice)
        return open_transport(group or dist.group.WORLD, CPU, everyone)


def values(seed, rank, numel):
    """Small integers, whose sums are exact in every dtype."""
    return torch.randint(-20, 20, (numel,), generator=torch.Generator().manual_seed(100 * seed + rank)).float()


def start_reduce(transport, seed, numel, wire=torch.float32):
    """Start reducing three gradients, of which rank 0 lacks the second. The result waits, and checks the sum."""
    rank, size = dist.get_rank(), dist.get_world_size()
    cuts = [0, numel // 3, numel + 5, numel * size]
    buckets = [values(seed, other, numel * size) for other in range(size)]
    contents = Contents([Region.flat(a, b - a) for a, b in pairwise(cuts)], numel * size, "a test")
    grads = [buckets[rank][a:b].clone() for a, b in pairwise(cuts)]
    if rank == 0:
        grads[1] = None
    buckets[0][cuts[1] : cuts[2]] = 0
    shard = torch.full((numel,), torch.nan)
    wait = transport.reduce(contents, grads, wire, shard)

    def finish():
        wait()
        assert torch.equal(shard, sum(buckets).view(size, -1)[rank])

    return finish


def start_gather(transport, seed, numel, dtype=torch.float32):
    rank, size = dist.get_rank(), dist.get_world_size()
    expected = torch.stack([values(seed, other, numel) for other in range(size)]).to(dtype)
    bucket = transport.new_weights(numel * size, dtype)
    bucket.view(size, -1)[rank] = expected[rank]
    wait = transport.gather(bucket, bucket.view(size, -1)[rank], "a test")

    def finish():
        wait()
        assert torch.equal(bucket, expected.view(-1))

    return finish


def exercise(transport, depth=2, buckets=12, sizes=(64, 192, 4096, 40_000)):
    """Two steps of mixed buckets, on ranks that fall behind in turn and wait for gathers in their own order."""
    agreed, own = random.Random(0), random.Random(dist.get_rank())
    for _ in range(2):
        in_flight = deque()
        for _ in range(buckets):
            if len(in_flight) == depth:
                in_flight.popleft()()
            wire = agreed.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
            in_flight.append(start_reduce(transport, agreed.getrandbits(20), agreed.choice(sizes), wire))
            time.sleep(own.choice([0, 0, 0, 0.005]))
        for finish in in_flight:
            finish()
        gathers = []
        for _ in range(buckets):
            dtype = agreed.choice([torch.float32, torch.bfloat16])
            gathers.append(start_gather(transport, agreed.getrandbits(20), agreed.choice(sizes), dtype))
            time.sleep(own.choice([0, 0, 0, 0.005]))
        own.shuffle(gathers)
        for finish in gathers:
            finish()
    return transport.name


def open_segments():
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:fused_dist_adam" in os.readlink(link):
                found[link.stat().st_ino] = link.stat()
    return found


@contextmanager
def on_host(number):
    """Make this rank look as if it were in a network namespace of that number."""
    readlink = os.readlink
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "readlink", lambda path: f"net:[{number}]" if path == "/proc/self/ns/net" else readlink(path))
        yield


@contextmanager
def little_shared_memory(on_rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == on_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * 2**20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def no_extension(on_rank):
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == on_rank:
            patch.setitem(sys.modules, "fused_dist_adam.kernels._cpu", None)
        yield


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("choice", ["shared", "gloo", "native"])
def test_sums_and_gathers(ranks, size, choice):
    assert ranks(size).run(lambda: exercise(opened(choice))) == [choice] * size


@pytest.mark.parametrize("depth", [1, 5, 30])
def test_any_pipeline_size_is_safe_in_shared_memory(ranks, depth):
    assert ranks(3).run(lambda: exercise(opened(), depth, buckets=40)) == ["shared"] * 3


def test_shared_memory_and_gloo_give_the_same_bits(ranks):
    def run():
        gradient = torch.randn(3 * 640, generator=torch.Generator().manual_seed(dist.get_rank()))
        shards, contents = torch.empty(2, 640), Contents([Region.flat(0, 3 * 640)], 3 * 640, "a test")
        for choice, shard in zip(["shared", "gloo"], shards, strict=True):
            opened(choice).reduce(contents, [gradient], torch.float32, shard)()
        assert torch.equal(*shards)

    ranks(3).run(run)


def test_starting_a_reduction_does_not_wait_for_a_peer(ranks):
    """The peer may be in another collective, such as SyncBatchNorm's."""

    def run():
        transport = opened("shared")
        for _ in range(4):
            if dist.get_rank() == 1:
                dist.barrier()
            started = [start_reduce(transport, seed, 64) for seed in range(3 * shared.TRAYS)]
            if dist.get_rank() == 0:
                dist.barrier()
            for finish in started:
                finish()
        dist.barrier()

    ranks(2).run(run, timeout=60)


def test_finishing_a_reduction_does_not_wait_for_a_peer_to_finish_it(ranks):
    def run():
        transport = opened("shared")
        started = [start_reduce(transport, seed, 64) for seed in range(3 * shared.TRAYS)]
        for turn in range(2):
            for finish in started if turn == dist.get_rank() else ():
                finish()
            dist.barrier()

    ranks(2).run(run, timeout=60)


@pytest.mark.parametrize("patience", [0, 60])
def test_only_a_rank_that_blocks_is_sent_a_message(ranks, patience):
    def run():
        transport, sent = opened("shared"), []
        send = dist.ProcessGroup.send
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shared, "_PATIENCE", patience)
            patch.setattr(dist.ProcessGroup, "send", lambda *args: sent.append(args[2]) or send(*args))
            exercise(transport, buckets=30)
        return len(sent)

    assert bool(sum(ranks(3).run(run))) == (patience == 0)


@pytest.mark.slow
def test_a_peer_that_never_comes_times_out(ranks):
    def run():
        transport = opened("shared", dist.new_group(timeout=timedelta(seconds=3)))
        if dist.get_rank() == 0:
            finish = start_reduce(transport, 0, 64)
            with pytest.raises(RuntimeError, match="Timed out"):
                finish()
            with pytest.raises(RuntimeError, match="restart the job"):
                finish()
        dist.barrier()

    ranks(2).run(run)


def test_two_optimizers_on_one_group_do_not_mix(ranks):
    def run():
        transports = list(enumerate([opened("shared"), opened("shared")]))
        order = transports if dist.get_rank() else transports[::-1]
        for finish in [start_reduce(transport, seed, 64) for seed, transport in order]:
            finish()

    ranks(2).run(run)


def test_a_bucket_too_large_for_a_tray_still_arrives(ranks):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shared, "TRAY_BYTES", 1024)
            transport = opened("shared")
            exercise(transport)
        assert 0 < transport.pool.nbytes < transport.buffer_bytes() <= transport.pool.nbytes + shared.TRAYS * 1024

    ranks(2).run(run)


def test_shared_memory_is_a_few_buckets_and_goes_with_the_optimizer(ranks):
    def run():
        before = open_segments()
        transport = opened("shared")
        numel = 2**14
        exercise(transport, buckets=30, sizes=[numel])
        segments = [status for inode, status in open_segments().items() if inode not in before]
        assert len(segments) == 2
        for status in segments:
            assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_nlink) == (0o600, os.getuid(), 0)
            assert 0 < status.st_blocks * 512 <= 5 * 2**21  # whole huge pages, where the system hands them out
        assert transport.buffer_bytes() <= 4 * numel * 8
        del transport
        assert open_segments().keys() <= before.keys()

    ranks(2).run(run)


def test_a_forked_child_keeps_its_own_weights(ranks):
    def run():
        weights = opened("shared").new_weights(2**20, torch.float32)
        child = os.fork()
        if child == 0:
            weights.numpy()[:] = 1
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert not weights.any()

    ranks(2).run(run)


@pytest.mark.parametrize("hosts", [(0, 0, 1, 1), (0, 1, 0, 0)])
def test_a_group_over_two_hosts_uses_gloo_between_them(ranks, hosts):
    def run():
        before = open_segments()
        with on_host(hosts[dist.get_rank()]):
            transport = opened()
        assert len(open_segments().keys() - before.keys()) == hosts.count(hosts[dist.get_rank()])
        return exercise(transport)

    assert ranks(4).run(run) == ["shared"] * 4


def test_starting_gathers_does_not_wait_for_another_host(ranks):
    def run():
        with on_host(dist.get_rank() // 2):
            transport = opened("shared")
        for host in range(2):
            if dist.get_rank() // 2 == host:
                started = [start_gather(transport, seed, 64) for seed in range(20)]
            dist.barrier()
        for finish in started:
            finish()

    ranks(4).run(run, timeout=60)


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        (lambda: little_shared_memory(on_rank=1), "rank 1 could not create a segment"),
        (lambda: on_host(dist.get_rank()), "no two of its ranks are on one host"),
        (lambda: no_extension(on_rank=1), "a rank lacks this version's CPU extension"),
    ],
)
def test_all_ranks_fall_back_to_gloo_unless_shared_memory_was_forced(ranks, obstacle, message):
    def run():
        with obstacle():
            with pytest.raises(RuntimeError, match=message):
                opened("shared")
            transport = opened()
        return exercise(transport)

    assert ranks(2).run(run) == ["gloo"] * 2


def test_a_peer_in_another_pid_namespace_means_gloo(ranks):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                parent = os.getppid()
                patch.setattr(os, "getpid", lambda: parent)
            return opened().name

    assert ranks(2).run(run) == ["gloo"] * 2


def test_an_impossible_choice_in_one_shard_group_raises_in_all(ranks):
    def run():
        group, _ = dist.new_subgroups(2)
        everyone = Topology(dist.group.WORLD, None, dist.group.WORLD)
        with little_shared_memory(on_rank=3), pytest.raises(RuntimeError, match="could not create a segment"):
            opened("shared", group, everyone)

    ranks(4).run(run)


def test_bad_choices_raise_on_every_rank(ranks):
    def run():
        with pytest.raises(ValueError, match="'shm' is not supported"):
            opened(["auto", "shm"][dist.get_rank()])
        with pytest.raises(ValueError, match="differs between the ranks"):
            opened(["auto", "gloo"][dist.get_rank()])

    ranks(2).run(run)


def test_a_killed_peer_raises_and_leaves_no_file(tmp_path):
    def run():
        transport = opened("shared")
        exercise(transport, buckets=2)
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(RuntimeError):
                start_reduce(transport, 0, 64)()
        (tmp_path / "raised").touch()

    before = set(Path("/dev/shm").glob("*fused*"))
    with pytest.raises(pytest.fail.Exception, match="rank 1: its process died"):
        Ranks(2).run(run)
    assert (tmp_path / "raised").exists()
    assert set(Path("/dev/shm").glob("*fused*")) == before
