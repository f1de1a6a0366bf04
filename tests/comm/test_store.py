"""Jobs on a real `TCPStore`, whose ranks come late, die, restart and exit."""

import os
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam.comm.poll import ask_whole_job
from tests.checkpoint.harness import assert_identical, train, trained
from tests.ranks import _context

pytestmark = pytest.mark.slow

MINUTE = timedelta(seconds=60)


def _rank(script, rank, port, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.set_num_threads(1)
    if port is not None:  # as torchrun's, the store outlives the ranks
        store = dist.TCPStore("127.0.0.1", port, timeout=MINUTE)
    elif rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        (folder / "new").write_text(str(store.port))
        (folder / "new").rename(folder / "port")
    else:
        wait_for(folder / "port")
        store = dist.TCPStore("127.0.0.1", int((folder / "port").read_text()), timeout=MINUTE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=MINUTE)
    script(rank, store, folder)


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def launch(script, folder, store=None, statuses=(0, 0)):
    """Returns what each rank wrote to stderr. Without `store`, rank 0 hosts one."""
    port = store and store.port
    processes = [_context.Process(target=_rank, args=(script, rank, port, folder)) for rank in range(2)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(90)
    finally:
        for process in processes:
            process.kill()
    errors = [(folder / f"stderr{rank}").read_text() for rank in range(2)]
    assert tuple(process.exitcode for process in processes) == statuses, "\n".join(errors)
    return errors


def set_timeout(seconds):
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))


def _reads_the_state_in_every_step(rank, store, folder):
    model, optimizer = trained(steps=1)
    counts = []
    for step in range(3):
        train(model, optimizer, [step])
        optimizer.state_norms()
        with optimizer.full_state(model.cube):
            pass
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.consolidate_state_dict()
        ask_whole_job(rank)
        dist.barrier()
        counts.append(sum("roll call" not in key for key in store.list_keys()))
        dist.barrier()
    assert len(set(counts)) == 1, counts


def test_the_store_does_not_grow(tmp_path):
    launch(_reads_the_state_in_every_step, tmp_path)


def _rank_0_is_11_minutes_late(rank, store, folder):
    _, optimizer = trained(steps=1)
    expected = optimizer.state_dict()
    set_timeout(30 * 60)

    class Clock:
        now, monotonic = 0, staticmethod(lambda: Clock.now)

        def sleep(seconds):
            Clock.now = min(Clock.now + 60, 11 * 60)
            if Clock.now == 11 * 60:
                (folder / "late").touch()
            time.sleep(0.01)

    if rank == 0:
        wait_for(folder / "late")
    else:
        fused_dist_adam.comm.poll.time = Clock
    assert_identical(optimizer.state_dict(), expected)
    dist.barrier()


def test_a_save_waits_as_long_as_the_group_would(tmp_path):
    launch(_rank_0_is_11_minutes_late, tmp_path)


def _dies_before_the_save(dead, message, rank):
    _, optimizer = trained(steps=1)
    set_timeout(2)
    if rank == dead:
        os._exit(9)
    with pytest.raises(RuntimeError, match=message):
        optimizer.state_dict()


def _rank_0_dies(rank, store, folder):
    _dies_before_the_save(0, "hosts it has died", rank)


def _rank_1_dies(rank, store, folder):
    _dies_before_the_save(1, r"(?s)has died.*rank 1: no answer", rank)


@pytest.mark.parametrize(("script", "statuses"), [(_rank_0_dies, (9, 0)), (_rank_1_dies, (0, 9))], ids=["0", "1"])
def test_a_save_names_a_dead_rank_by_the_groups_timeout(tmp_path, script, statuses):
    launch(script, tmp_path, statuses=statuses)


def _loads_under_fsdp(rank, store, folder):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 4), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = fused_dist_adam.AdamW(model.parameters(), checkpoint_timeout=20)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    saved = optimizer.state_dict(sharded=False)
    if not (folder / "restarted").exists():
        if rank == 1:
            wait_for(folder / "waiting")
            os._exit(9)
        fused_dist_adam.comm.poll.time = SimpleNamespace(
            monotonic=time.monotonic, sleep=lambda seconds: ((folder / "waiting").touch(), os._exit(9))
        )
    elif rank == 0:
        time.sleep(0.2)  # the other rank finds the keys of the first attempt
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict(sharded=False), saved)
    dist.barrier()


def test_a_job_that_died_while_loading_resumes_on_the_same_store(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    launch(_loads_under_fsdp, tmp_path, store, statuses=(9, 9))
    for key in store.list_keys():
        if "fused_dist_adam" not in key:  # gloo could read a dead rank's address
            store.delete_key(key)
    assert any("load_state_dict" in key for key in store.list_keys())
    (tmp_path / "restarted").touch()
    launch(_loads_under_fsdp, tmp_path, store)


def _rank_1_works_on(rank, store, folder):
    _, optimizer = trained(steps=1)
    set_timeout(1)
    if rank == 1:
        (watched,), deadline = fused_dist_adam.guards.stalls._watchdog.watched, time.monotonic() + 30
        fused_dist_adam.comm.notes.notes_on(watched.groups[0])  # passes the timeout on, as any launch would
        while watched.watch._has_store:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    del optimizer


def test_nothing_is_logged_when_rank_0_exits_before_another(tmp_path):
    assert "c10d" not in launch(_rank_1_works_on, tmp_path)[1]
