"""Update rules, and the launches that apply them. Start with base.py."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .adam import AdamRule
from .base import Rule
from .muon import MuonRule

# A parameter group names its rule under this key, which checkpoints keep. A group without the key follows Adam.
RULE_KEY = "fused_dist_adam_rule"
RULES: dict[str, Rule] = {"adam": AdamRule(), "muon": MuonRule()}


def rule_of(group: Mapping[str, Any]) -> Rule:
    name = group.get(RULE_KEY, "adam")
    if name not in RULES:
        raise ValueError(f"a parameter group has the update rule {name!r}, but this release knows only {list(RULES)}")
    return RULES[name]
