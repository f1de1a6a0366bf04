import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

from tests import system
from tests.ranks import Ranks

# The tests run more processes than there are cores, so a thread that spins takes the core from the one it waits for.
# Every process that a test starts inherits both settings.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # it is read when torch is imported
with contextlib.suppress(AttributeError, OSError):  # Linux only
    # Gloo's socket thread spins on a lock that a sender holds. Under this policy it does not preempt that sender.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A parallel run hands a worker one file at a time, or one of these batches. A batch keeps together the files that share
# a costly set-up. The batches go first, in this order, so that no worker starts a long one as the others finish.
# Tests are named by the start of their ids, after "tests/": the process that hands them out cannot see their markers.
BATCHES = [
    tuple(  # they share one build of the CUDA extension and one Triton cache
        f"gpu_code/test_{name}.py"
        for name in ("compiles", "computes", "fallback", "optimizer", "planted_faults", "sanitizers")
    ),
    ("integrations/megatron/",),
    ("test_install.py",),
    ("test_benchmarks.py",),
    ("integrations/trainers/",),
    ("kernels/test_interpreter.py",),
    ("test_examples.py",),
    ("optimizer/test_pretrained.py",),
    ("gpu_code/test_gpu_suite.py",),
    ("gpu_code/test_ordering.py",),
    ("optimizer/test_parity.py",),
]

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def batch_of(test_id):
    """Return a key that the tests of one batch or file share, and that sorts in the order they start."""
    for index, names in enumerate(BATCHES):
        if test_id.removeprefix("tests/").startswith(names):
            return index, ""
    return len(BATCHES), test_id.partition("::")[0]


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run only the last case of each parametrized test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept = [item for item in items if all(system.has(*need.args) for need in item.iter_markers("needs"))]
    if config.option.one_case:
        kept = list({item.nodeid.partition("[")[0]: item for item in kept}.values())
    if left_out := set(items) - set(kept):
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = kept
    if hasattr(config, "workerinput"):  # in a worker of a parallel run
        items.sort(key=lambda item: batch_of(item.nodeid))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class Batches(LoadScopeScheduling):
        def _split_scope(self, nodeid):  # xdist's own groups would change the ids that failures are reported under
            return str(batch_of(nodeid))

    config.option.loadscopereorder = False  # or the batch with the most tests would go first
    return Batches(config, log)


def pytest_terminal_summary(terminalreporter):
    """The table of gpu_code/test_compiles.py. It is here since a parallel run reports from outside that folder."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    rows = [value for report in reports for name, value in report.user_properties if name == "gpu_resources"]
    if rows:
        terminalreporter.section("GPU kernels; loads and stores are instructions x bits, masked tails included")
        terminalreporter.line(f"{'':<6} {'target':<6} {'kernel':<44} registers spilled  {'loads':<26} stores")
        for row in sorted(rows):
            terminalreporter.line(row)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is the shared pool of `n` processes."""
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size))
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=["sharded", "full"])
def mode(request):
    return request.param


@pytest.fixture
def check(ranks):
    """Compare a script with the reference, on real ranks."""
    from tests.harness import compare

    def run(script, world=2, env=None, **options):
        ranks(world).run(lambda: compare(script, **options) and None, env=env)

    return run
