"""Torch's `state_dict()` follows the training. Ours does not, so it must not be saved with later weights unnoticed."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.harness import assert_identical, to_bytes, train
from tests.checkpoint.test_saved_is_live import build

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")

SAVES = {
    "one file": lambda saved, folder: to_bytes(saved),
    "a file each": lambda saved, folder: [to_bytes(part) for part in saved.values()],
    "the optimizer first": lambda saved, folder: [to_bytes(part) for part in reversed(saved.values())],
    "copied at the save": lambda saved, folder: to_bytes(saved | {"model": copy.deepcopy(saved["model"])}),
    "dcp": lambda saved, folder: dcp.save(saved, checkpoint_id=folder),
}


def refusal():
    return pytest.raises(RuntimeError, match=r"current weights.*earlier step.*anew for each save")


@pytest.fixture
def old():
    """A run, a dict of an earlier step with its live weights, and the same with a copy of the weights then."""
    model, optimizer = build("fp32", 2)
    kept = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    best = kept | {"model": copy.deepcopy(kept["model"])}
    to_bytes(kept)
    train(model, optimizer, [2])
    return model, optimizer, kept, best


@pytest.mark.parametrize("save", SAVES)
def test_an_old_dict_beside_the_current_weights_raises_until_a_new_one_is_taken(old, tmp_path, save):
    _, optimizer, kept, _ = old
    with refusal():
        SAVES[save](kept, tmp_path)
    SAVES[save](kept | {"optimizer": optimizer.state_dict()}, tmp_path)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("how", ["own weights", "a new dict too", "weights restored", "state restored"])
def test_an_old_dict_may_be_saved_as_part_of_a_whole_checkpoint(old, tmp_path, save, how):
    model, optimizer, kept, best = old
    if how == "own weights":
        SAVES[save](best, tmp_path)
        kept = {"model": kept["model"]}
    elif how == "a new dict too":
        kept = {"best": best} | kept | {"optimizer": optimizer.state_dict()}
    elif how == "weights restored":
        model.load_state_dict(best["model"])
    else:
        optimizer.load_state_dict(best["optimizer"])
    SAVES[save](kept, tmp_path)
    train(model, optimizer, [3])
    with refusal():
        to_bytes([model.state_dict(), best["optimizer"]])


def test_a_save_that_raises_has_written_the_weights_even_if_the_dict_holds_itself(old):
    model, _, kept, _ = old
    kept["itself"], file = kept, io.BytesIO()
    with refusal():
        torch.save(kept, file)
    file.seek(0)
    assert_identical(torch.load(file, weights_only=False)["model"], model.state_dict())
