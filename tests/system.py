"""What a few tests need of the machine, beyond Python, make and a C++ compiler. `make test` runs this first.

A test that is marked `needs(NAME)` is left out where that is missing. With `--strict`, as in CI, that is an error.
"""

import functools
import subprocess
import sys
import sysconfig
from pathlib import Path

_COMPILE = "echo 'int main() {}' | g++ -std=c++20 -x c++ - -o /dev/null -fsanitize="
# For each name: a shell command that succeeds if the machine has it, and what to install otherwise.
NEEDS = {
    "git": ("git --version", "git, to install the package from a URL"),
    "namespaces": (
        "unshare --map-root-user --net sh -c 'nsenter --version && ip link set lo up && tc qdisc show'",
        "iproute2, util-linux or the right to make user namespaces, to count the traffic between ranks",
    ),
    "sanitizers": (
        f"{_COMPILE}address,undefined && {_COMPILE}thread",
        "g++ with libasan, libubsan and libtsan, to check the CUDA source on host threads",
    ),
}


@functools.cache
def has(name):
    return subprocess.run(NEEDS[name][0], shell=True, capture_output=True, timeout=120).returncode == 0


if __name__ == "__main__":
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("The tests build the kernels, which takes Python's headers. Install them, as with python3-dev.")
    for name, (_, what) in NEEDS.items():
        if not has(name):
            print(f'This machine lacks {what}. The tests marked needs("{name}") are left out.')
    sys.exit("--strict" in sys.argv and not all(map(has, NEEDS)))
