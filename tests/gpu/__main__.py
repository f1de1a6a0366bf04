"""Check and time the kernels and the optimizer on this machine's GPUs. Run it from the root of the repository."""

import argparse
import sys

from benchmarks.gpu import command

from .stages import plan


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STAGE", help="run only these, after the build (default: all)")
    parser.add_argument("--tiny", action="store_true", help="run the benchmarks at sizes whose figures mean nothing")
    command.add_arguments(parser)
    sys.exit(command.run(parser, parser.parse_args(), plan))


if __name__ == "__main__":
    main()
