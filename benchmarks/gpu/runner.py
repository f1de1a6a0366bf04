"""Runs one stage in processes of its own, since a CUDA error spoils its process and a hang needs a kill."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from ..common import fork_jobs_directly
from .stage import CannotRun, Findings, Machine, Result, Stage, Verdict


def run_stage(stage: Stage, machine: Machine, folder: Path, start_method: str = "spawn") -> Result:
    """Leave what the stage prints in `folder` as NAME.log, and its result as NAME.json."""
    log, saved = folder / f"{stage.name}.log", folder / f"{stage.name}.json"
    saved.unlink(missing_ok=True)  # an interrupted run must not leave an earlier verdict behind
    log.write_text("")
    start = time.monotonic()
    if obstacle := _obstacle(stage, machine):
        verdict, findings = Verdict.NOT_RUN, Findings(obstacle)
    else:
        verdict, findings = _supervise(stage, machine, log, start_method)
    result = Result(stage.name, verdict, findings, time.monotonic() - start)
    saved.write_text(json.dumps(dataclasses.asdict(result), indent=2))
    return result


def _obstacle(stage: Stage, machine: Machine) -> str | None:
    if machine.cards < stage.cards:
        return f"it needs {stage.cards} cards, and there are {machine.cards}"
    if machine.free_gb < stage.gigabytes:
        return f"it needs {stage.gigabytes:.0f} GB free on a card, and {machine.free_gb:.0f} are"
    if not machine.backends:
        return "no backend was built"
    if stage.backend not in (None, *machine.backends):
        return f"the {stage.backend} backend was not built"
    return None


def _supervise(stage: Stage, machine: Machine, log: Path, start_method: str) -> tuple[Verdict, Findings]:
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer")
        arguments = pickle.dumps(stage), machine, log, answer  # a fork would not notice a stage that cannot be sent
        process = multiprocessing.get_context(start_method).Process(target=_work, args=arguments)
        process.start()
        deadline = time.monotonic() + stage.seconds
        try:
            while (running := process.is_alive()) and time.monotonic() < deadline:
                time.sleep(0.02)  # join() would also wait for any child that has inherited the process's pipes
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks and compilers
            process.join()
        if answer.exists():
            return pickle.loads(answer.read_bytes())
    last = _last_line(log.read_text(errors="replace"))
    if running:
        return Verdict.TIMED_OUT, Findings(f"killed after {stage.seconds:.0f} s; it last printed: {last}")
    return Verdict.FAILED, Findings(f"its process died with status {process.exitcode}; it last printed: {last}")


def _work(pickled_stage: bytes, machine: Machine, log: Path, answer: Path) -> None:
    os.setsid()  # all that it starts is now in one process group, which one signal kills
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = os.fdopen(output, "a", buffering=1)
    if machine.rehearsal:
        fork_jobs_directly()
    try:
        findings = pickle.loads(pickled_stage).work(machine)
        missed = not machine.tiny and not all(target.met for target in findings.targets)
        outcome = Verdict.MISSED if missed else Verdict.PASSED, findings
    except CannotRun as reason:
        outcome = Verdict.NOT_RUN, Findings(str(reason))
    except Exception as error:
        traceback.print_exc()
        outcome = Verdict.FAILED, Findings(_gist(error))
    unfinished = answer.with_suffix(".part")
    unfinished.write_bytes(pickle.dumps(outcome))
    unfinished.rename(answer)
    os._exit(0)  # a normal exit would wait for ranks that hang


def _last_line(text: str) -> str:
    return next((line.strip() for line in reversed(text.splitlines()) if line.strip()), "nothing")


def _gist(error: Exception) -> str:
    """The error on one line, without the traceback that the failure of a rank carries in its message."""
    lines = [line for line in str(error).splitlines() if line and not line.startswith(("  ", "Traceback"))]
    return f"{type(error).__name__}: {' '.join(lines)}"[:400]
