"""Install the package as users do, with pip's build isolation, and run it away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore", "csrc", "fused_dist_adam"]
# The first test builds the kernels as users get them. The others test packaging, and this compiles ten times as fast.
UNOPTIMISED = 'exec c++ "$@" -O0'
TRAIN = """
import os, sys, tempfile
import torch, torch._dynamo, torch.distributed as dist
import fused_dist_adam

store = os.path.join(tempfile.mkdtemp(dir="."), "store")
rank = int(os.fork() == 0)  # after the imports, which take most of the time
if rank:
    sys.stderr = open(os.devnull, "w")
dist.init_process_group("gloo", init_method=f"file://{os.path.abspath(store)}", rank=rank, world_size=2)
for _ in range(2):
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 50_000)) for _ in range(2))
    optimizer = fused_dist_adam.AdamW([ours], lr=0.1)
    for param, stepper, target in (ours, optimizer, 4 * rank), (theirs, torch.optim.AdamW([theirs], lr=0.1), 2):
        (param - target).square().sum().backward()
        stepper.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizer.memory_report()["moments"] < 2 * ours.nbytes
dist.barrier()
if rank:
    os._exit(0)
assert os.wait()[1] == 0
print(fused_dist_adam.__file__, fused_dist_adam.__version__, optimizer.backend, sep="\\n")
"""

pytestmark = [pytest.mark.compiled, pytest.mark.network]


def run(*command, cwd, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class Site:
    """A folder to install into. Python runs with it, with this environment's torch, and blind to the checkout."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def install(self, what, **environment):
        options = ["--no-deps", "--no-cache-dir", "--verbose", "--target", self.folder]
        result = run(sys.executable, "-m", "pip", "install", *options, what, cwd=self.folder, **environment)
        return result.stdout + result.stderr

    def python(self, *arguments):
        # -S skips the .pth file of an editable install.
        path = os.pathsep.join([str(self.folder), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
        return run(sys.executable, "-S", *arguments, cwd=self.folder, PYTHONPATH=path)

    def extensions(self):
        return {path.name.split(".")[0] for path in self.folder.rglob("*.so")}

    def train(self):
        """On 2 ranks. Return the backend that took the steps, and the first rank's warnings."""
        result = self.python("-W", "always::RuntimeWarning", "-c", TRAIN)
        file, version, backend = result.stdout.splitlines()
        assert Path(file).is_relative_to(self.folder)
        assert (self.folder / f"fused_dist_adam-{version}.dist-info").is_dir()
        return backend, result.stderr


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources without build products, as in a fresh clone."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    for path in (ROOT / name for name in SOURCES):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        elif path.exists():
            shutil.copy(path, folder)
    return folder


def test_pip_install_builds_every_kernel_that_has_a_compiler(site, checkout):
    site.install(checkout)
    home = os.environ.get("CUDA_HOME")
    has_nvcc = Path(home or "/usr/local/cuda", "bin/nvcc").exists() or (not home and shutil.which("nvcc"))
    assert site.extensions() == ({"_cpu", "_cuda"} if has_nvcc else {"_cpu"})
    assert (site.folder / "fused_dist_adam/py.typed").exists()
    backend, notices = site.train()
    assert backend == "cpu" and "fused_dist_adam is using" not in notices
    status = site.python("-m", "fused_dist_adam").stdout
    assert "on torch's threads" in status
    assert ("not built" in status) != bool(has_nvcc)


def test_a_wheel_built_from_the_sdist_installs_where_there_is_no_compiler(site, checkout, tmp_path):
    compiler = script(tmp_path / "c++", UNOPTIMISED)
    tools = {"CUDA_HOME": tmp_path, "CC": compiler, "CXX": compiler}
    # `build` makes the sdist first, and the wheel from that alone.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout, cwd=tmp_path, **tools)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    assert "-cp311-abi3-" in wheel.name
    shutil.unpack_archive(sdist, tmp_path / "unpacked")
    assert {path.name for path in tmp_path.glob("unpacked/*/csrc/*")} == set(os.listdir(ROOT / "csrc"))
    site.install(wheel, CC="false", CXX="false")
    assert site.train()[0] == "cpu"


@pytest.mark.needs("git")
def test_a_git_url_installs_with_a_failing_nvcc_and_a_compiler_without_openmp(site, checkout, tmp_path):
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "-m", "Sources", cwd=checkout)
    script(tmp_path / "cuda/bin/nvcc", '[ "$1" = --list-gpu-code ] && echo sm_80')
    compiler = script(tmp_path / "c++", f'case "$*" in *-fopenmp*) exit 1;; esac; {UNOPTIMISED}')
    log = site.install(f"git+{checkout.as_uri()}", CUDA_HOME=tmp_path / "cuda", CC=compiler, CXX=compiler)
    assert "installing without fused_dist_adam.kernels._cuda" in log
    assert site.extensions() == {"_cpu"}
    assert site.train()[0] == "cpu"
    assert "the compiler had no OpenMP" in site.python("-m", "fused_dist_adam").stdout


def test_the_sdist_installs_without_any_compiler_and_says_once_what_was_lost(site, checkout, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, checkout, cwd=tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")
    site.install(sdist, CC=tmp_path / "missing", CXX=tmp_path / "missing", CUDA_HOME=tmp_path)
    assert site.extensions() == set()
    backend, notices = site.train()
    assert backend == "torch"
    assert notices.count("fused_dist_adam is using the torch backend") == 1
    assert "C++17 compiler" in notices
