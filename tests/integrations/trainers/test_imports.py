import subprocess
import sys

import pytest

pytestmark = pytest.mark.framework


def test_importing_the_package_imports_no_trainer():
    script = "import sys, fused_dist_adam; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True, timeout=200).split())
    assert "fused_dist_adam.checkpoint" in loaded
    assert not loaded & {"transformers", "accelerate", "lightning", "pytorch_lightning", "torch.distributed.checkpoint"}
