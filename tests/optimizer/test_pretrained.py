"""Real pretrained models fine-tune with the loss curve of DDP and torch's AdamW."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_dist_adam
from tests.harness import assert_replicas_equal, decay_groups, rank
from tests.ranks import Ranks

STEPS = 5

pytestmark = [pytest.mark.framework, pytest.mark.network]


@pytest.fixture(scope="module")
def pair():
    """Two ranks of their own. They touch gigabytes of new memory, which takes fewer page faults in huge pages."""
    pool = Ranks(2, {"THP_MEM_ALLOC_ENABLE": "1"})
    yield pool
    pool.close()


def language_model(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder).train()
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = AutoTokenizer.from_pretrained(folder)(topics["with"], return_tensors="pt").input_ids
    tokens = tokens[:, 32 * rank() : 32 * rank() + 32]
    return model, {"input_ids": tokens, "labels": tokens}


def image_model(folder):
    from transformers import AutoModelForImageClassification

    # BatchNorm keeps its statistics: over so small a batch it makes any two runs drift apart within a few steps.
    model = AutoModelForImageClassification.from_pretrained(folder).eval().to(memory_format=torch.channels_last)
    images = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(rank()))
    return model, {"pixel_values": images.to(memory_format=torch.channels_last), "labels": torch.arange(4) + rank()}


def fine_tune(model, optimizer, inputs):
    losses = []
    for step in range(STEPS):
        torch.manual_seed(step)  # the same dropout
        loss = model(**inputs).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "load"), [("distilbert/distilgpt2", language_model), ("microsoft/resnet-50", image_model)]
)
def test_fine_tuning_follows_ddp(pair, name, load):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])

    def script():
        model, inputs = load(folder)
        strides = [p.stride() for p in model.parameters()]
        reference = DistributedDataParallel(copy.deepcopy(model))
        expected = fine_tune(reference, torch.optim.AdamW(decay_groups(reference), lr=1e-4, eps=1e-6), inputs)
        actual = fine_tune(model, fused_dist_adam.AdamW(decay_groups(model), lr=1e-4, eps=1e-6), inputs)
        assert strides == [p.stride() for p in model.parameters()]
        assert_replicas_equal(model)
        return actual, expected

    for actual, expected in pair.run(script, timeout=280):
        print(actual, expected)
        assert actual == pytest.approx(expected, rel=1e-3)
        assert actual[-1] < 0.95 * actual[0]
