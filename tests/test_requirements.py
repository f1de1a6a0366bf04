"""Installing the package must leave a vendor's torch and Triton in place."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
REQUIRED = {requirement.name: requirement for requirement in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(
    "version",
    [
        "2.11.0a0+eb65b36914.nv26.02",
        "2.11.0a0+git1a2b3c4",
        "2.11.0.dev20260105+cu130",
        "2.12.0+rocm7.2",
        "2.14.1+xpu",
        "2.16.0",
        "2.17.0a0+git1a2b3c4",
        "3.0.0",
    ],
)
def test_an_installed_build_of_torch_is_kept(version):
    assert REQUIRED["torch"].specifier.contains(version, prereleases=True)  # as pip judges what is installed


@pytest.mark.parametrize("version", ["2.10.0", "2.10.0a0+git1a2b3c4"])
def test_an_unsupported_torch_is_not(version):
    assert not REQUIRED["torch"].specifier.contains(version, prereleases=True)


def test_nothing_asks_for_triton():
    extras = [Requirement(line).name for lines in PROJECT["optional-dependencies"].values() for line in lines]
    assert not [name for name in [*REQUIRED, *extras] if "triton" in name]


def test_the_extras_admit_the_megatron_releases_that_are_tested():
    root = Path(__file__).parents[1]
    makefile = (root / "Makefile").read_text()
    (oldest,) = re.findall(r"megatron-core==(\S+)", (root / "requirements-dev.txt").read_text())
    (newer,) = re.findall(r"NEW_MEGATRON \?= (.+)", makefile)
    (bridge,) = re.findall(r"megatron-bridge==(\S+)", makefile)
    extras = PROJECT["optional-dependencies"]
    assert all(version in Requirement(extras["megatron"][0]).specifier for version in [oldest, *newer.split()])
    assert bridge in Requirement(extras["bridge"][0]).specifier
