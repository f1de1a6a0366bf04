"""torchtitan takes its device for a GPU. This makes it the CPU, before any test imports the rest."""

import types
from unittest import mock

import torch
import torchtitan.tools.utils

torchtitan.tools.utils.device_type = "cpu"
torchtitan.tools.utils.device_module = mock.Mock(
    **{
        "get_device_name.return_value": "A100",
        "get_device_properties.return_value": types.SimpleNamespace(total_memory=2**30),
        "memory_stats.return_value": {},
    }
)
torchtitan.tools.utils.get_local_device = lambda: torch.device("cpu")
