"""A signal's handler that saves, as Lightning's does under SLURM, gets a whole step."""

import faulthandler
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from tests.checkpoint.harness import assert_identical, snapshot, train, trained
from tests.harness import rank


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, previous)


def before_next(owner, name, action):
    def once(*args, **kwargs):
        delattr(owner, name)
        action()
        return getattr(owner, name)(*args, **kwargs)

    setattr(owner, name, once)


def places(optimizer):
    engine = optimizer._engine
    return {
        "before": (optimizer, "_check_step_is_allowed"),
        "agreement": (engine.agreement, "share"),
        "update": (engine._updater, "run"),
        "end": (engine.overlap, "end_step"),
    }


@pytest.mark.parametrize(
    ("where", "options", "steps"),
    [
        (["update"], {}, 3),
        (["agreement", "end"], {}, 3),
        (["update", "end"], {"overlap_param_sync": True}, 3),
        (["before", "agreement"], {}, 2),
        (["agreement", "before"], {"distributed_size": 1}, 2),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_handler_saves_a_whole_step_and_training_goes_on(ranks, where, options, steps):
    def script():
        saved = []
        model, optimizer = trained("remainders", 0, **options)
        optimizer.attach(model)
        train(model, optimizer, range(2))
        before_next(*places(optimizer)[where[rank()]], lambda: signal.raise_signal(signal.SIGUSR1))
        with handling(signal.SIGUSR1, lambda *_: (saved.append(snapshot(model, optimizer)), dist.barrier())):
            train(model, optimizer, [2, 3])
        assert_identical(saved, [snapshot(*trained("remainders", steps))])
        assert_identical(snapshot(model, optimizer), snapshot(*trained("remainders", 4)))

    ranks(len(where)).run(script)


def test_ctrl_c_inside_a_step_is_raised_after_it():
    model, optimizer = trained(steps=1)
    before_next(*places(optimizer)["update"], lambda: signal.raise_signal(signal.SIGINT))
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        train(model, optimizer, [1])
    optimizer.zero_grad()
    train(model, optimizer, [2])
    assert_identical(snapshot(model, optimizer), snapshot(*trained(steps=3)))


def test_a_second_ctrl_c_is_raised_at_once_and_training_then_needs_a_checkpoint():
    model, optimizer = trained(steps=1)
    saved = snapshot(model, optimizer)
    before_next(*places(optimizer)["end"], lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        train(model, optimizer, [1])
    with pytest.raises(RuntimeError, match=r"step\(\) was interrupted.*Load a checkpoint"):
        optimizer.step()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.zero_grad()
    train(model, optimizer, [1])
    assert_identical(snapshot(model, optimizer), snapshot(*trained(steps=2)))


def test_a_handler_runs_while_a_step_waits_for_a_rank_that_does_not_come(ranks, tmp_path):
    def handler(*_):
        with pytest.raises(RuntimeError, match="was interrupted"):  # the other rank could still complete the step
            optimizers[0].state_dict(sharded=True)
        (tmp_path / "handled").touch()

    def script():
        model, optimizer = trained(steps=1)
        optimizers.append(optimizer)
        model(1).backward()
        if rank() == 0:
            before_next(*places(optimizer)["agreement"], lambda: signal.raise_signal(signal.SIGTERM))
        deadline = time.monotonic() + 30
        while rank() == 1 and not (tmp_path / "handled").exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        with handling(signal.SIGTERM, handler):
            optimizer.step()
        dist.barrier()

    optimizers = []
    ranks(2).run(script)


def test_a_step_keeps_a_native_handler_that_lies_over_pythons(tmp_path):
    with handling(signal.SIGUSR2, lambda *_: None), (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=False)
        trained(steps=1)
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_another_thread_can_step():
    results = []
    thread = threading.Thread(target=lambda: results.append(snapshot(*trained(steps=1))))
    thread.start()
    thread.join()
    assert_identical(results, [snapshot(*trained(steps=1))])
