"""Reads numbers, units and names as people write them on the command line or in a configuration file."""

from __future__ import annotations

import contextlib
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence

import torch

_COUNTS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_GIGABYTES = {
    "b": 1e-9,
    "bytes": 1e-9,
    **{prefix + suffix: 1000.0 ** (power - 3) for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b")},
    **{prefix + suffix: 1024**power / 1e9 for power, prefix in enumerate("kmgt", 1) for suffix in ("i", "ib")},
}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64", "byte": "uint8"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*(\.\d*)?")


def join_units(arguments: Sequence[str]) -> list[str]:
    """The shell splits `80 GB` and `7 000 000` into several arguments."""
    joined: list[str] = []
    for word in arguments:
        continues = word.lower() in _COUNTS or word.lower() in _GIGABYTES or re.fullmatch(r"\d{3}", word)
        if continues and joined and joined[-1][-1:].isdecimal():
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def parameters(text: str) -> float:
    number, unit = _quantity(text, _COUNTS, "7B, 125M or 1.5e9")
    if unit is None and number < 1000:
        raise ArgumentTypeError(
            f"{text!r} is too few parameters, so its unit may be missing: write {number:g}B for billions or "
            f"{number:g}M for millions"
        )
    if number * (unit or 1) > 1e18:
        raise ArgumentTypeError(f"{text!r} is too many parameters")
    return number * (unit or 1)


def gigabytes(text: str) -> float:
    number, unit = _quantity(text, _GIGABYTES, "80, 80GB or 80GiB")
    if unit is None and number >= 10_000:
        likely, meant = ("bytes", f"{number / 1e9:g}GB") if number >= 1e7 else ("MiB", f"{number:.0f}MiB")
        raise ArgumentTypeError(
            f"{text!r} gigabytes is too much for one rank, and looks like {likely}: write {meant}, or add the unit "
            "that you mean"
        )
    return number * (unit or 1)


def count(text: str) -> int:
    digits = _without_separators(text.strip())
    if not re.fullmatch(r"\d+(_\d+)*", digits) or not int(digits):
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(digits)


def name(text: str) -> str:
    return text.strip().lower()


def precision(text: str) -> str:
    plain = name(text).removeprefix("torch.")
    return _PRECISIONS.get(plain, plain)


def dtype(text: str) -> torch.dtype | None:
    plain = name(text).removeprefix("torch.")
    found = vars(torch).get(_DTYPES.get(plain, plain))
    return found if isinstance(found, torch.dtype) else None


def _quantity(text: str, units: Mapping[str, float], examples: str) -> tuple[float, float | None]:
    """The number, and the size of its unit if it has one."""
    written = name(text)
    unit = max(filter(written.endswith, units), key=len, default="")
    number = written.removesuffix(unit).strip()
    digits = _without_separators(number)
    # Before a unit such as B or GB, "1,500" is as likely to be one and a half.
    if "," in digits or (units.get(unit, 0) >= 1 and re.fullmatch(r"\d+,\d+", number)):
        raise ArgumentTypeError(
            f"the comma in {text!r} is ambiguous: write decimals with a point, as in 1.5, and thousands as in 1_500"
        )
    with contextlib.suppress(ValueError):
        if 0 < float(digits) < math.inf:
            return float(digits), units.get(unit)
    raise ArgumentTypeError(f"{text!r} is not a positive number such as {examples}")


def _without_separators(number: str) -> str:
    return re.sub("[, ]", "", number) if _THOUSANDS.fullmatch(number) else number
