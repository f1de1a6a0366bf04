"""The demo, killed and resumed."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

DEMO = Path(__file__).parents[2] / "examples" / "train_gpt.py"
STEPS = 24
SMALL = ["--steps", STEPS, "--layers", 1, "--width", 32, "--context", 8, "--global-batch", 6, "--lr", 0.03]

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def run_rank(rank, size, port, arguments, log):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")  # the launcher serves the store, as torchrun does
    torch.set_num_threads(1)
    sys.argv = [str(DEMO), *map(str, SMALL + arguments)]
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    runpy.run_path(str(DEMO), run_name="__main__")


@contextmanager
def job(size, folder, *arguments):
    listener = socket.create_server(("127.0.0.1", 0))  # it stays open, or another test could take the port
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    context, log = multiprocessing.get_context("forkserver"), folder.with_suffix(".log")
    arguments = ["--checkpoint", folder, *arguments]
    processes = [context.Process(target=run_rank, args=(rank, size, port, arguments, log)) for rank in range(size)]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in reversed(processes):  # the first may be stopped; the others must not see it die and exit
            process.kill()
            process.join()
        del store


def finish(size, folder, *arguments, status=0):
    with job(size, folder, *arguments) as processes:
        for process in processes:
            process.join(200)
        log = folder.with_suffix(".log").read_text()
        assert [process.exitcode for process in processes] == [status] * size, log
        return log


def kill_during_a_save(processes, folder):
    def is_saving():
        try:
            return any(folder.glob("step-*")) and any(folder.glob("unfinished/*.distcp"))
        except FileNotFoundError:
            return False

    while all(process.is_alive() for process in processes):
        if is_saving():
            os.kill(processes[0].pid, signal.SIGSTOP)  # the first rank is the one that completes a save
            time.sleep(0.05)
            if is_saving():
                return
            os.kill(processes[0].pid, signal.SIGCONT)
        time.sleep(0.001)
    pytest.fail(folder.with_suffix(".log").read_text())


def losses_in(folder):
    state = {"losses": []}
    dcp.load(state, checkpoint_id=folder / f"step-{STEPS}")
    return state["losses"]


def test_killed_during_a_save_it_resumes_on_more_ranks_and_follows_the_curve(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    finish(1, whole)
    with job(2, killed, "--save-every", 2) as processes:
        kill_during_a_save(processes, killed)
    assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 2
    (last,) = killed.glob("step-*")
    assert (killed / "unfinished").is_dir()

    assert f"resuming from {last}" in finish(3, killed)
    assert [path.name for path in killed.iterdir()] == [f"step-{STEPS}"]
    assert losses_in(killed) == pytest.approx(losses_in(whole), rel=1e-4)
    assert "was trained with --global-batch 6" in finish(1, killed, "--global-batch", 5, status=1)
