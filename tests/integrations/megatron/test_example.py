import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "megatron_gpt.py"

pytestmark = pytest.mark.framework


def run_example(flags):
    """Returns the losses that this rank printed."""
    from tests.integrations.megatron import training

    training.forget_arrangement()
    example = runpy.run_path(str(EXAMPLE))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example["train"](example["parse_arguments"](flags.split()))
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output.getvalue())]


def test_the_example_learns_and_resumes_with_tensor_parallelism(ranks, tmp_path):
    first = ranks(2).run(run_example, f"--steps 12 --checkpoint {tmp_path}/gpt")[0]
    second = ranks(2).run(run_example, f"--steps 2 --tensor-parallel 2 --checkpoint {tmp_path}/gpt")[0]
    assert first[-1] < 0.7 * first[0]
    assert second[0] < 0.7 * first[0]
