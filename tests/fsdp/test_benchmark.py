import pytest

from benchmarks import fsdp

pytestmark = pytest.mark.slow


@pytest.mark.slow
def test_the_benchmark_runs():
    (report,) = fsdp.run("cpu", tiny=True)
    ours, low_bit, torchs = (row["State, bytes a parameter"] for row in report.rows)
    assert ours == pytest.approx(torchs, rel=0.01) and low_bit < 0.3 * ours
    assert all(row["step(), ms"].median > 0 for row in report.rows)
