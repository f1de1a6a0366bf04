import pytest

from tests.checkpoint.harness import (
    PRECISIONS,
    assert_identical,
    build,
    load_sharded,
    save_sharded,
    snapshot,
    train,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def resume(precision, folder):
    model, optimizer = trained(precision)
    saved = snapshot(model, optimizer)
    save_sharded(model, optimizer, folder)
    train(model, optimizer, range(3, 6))
    expected = snapshot(model, optimizer)
    for order in ("model first", "optimizer first", "sharded"):
        model, optimizer = build(precision, seed=1, lr=0.5)
        if order == "sharded":
            load_sharded(model, optimizer, folder)
        else:
            parts = [(model, saved["model"]), (optimizer, saved["optimizer"])]
            for target, state in parts if order == "model first" else reversed(parts):
                target.load_state_dict(state)
        assert_identical(snapshot(model, optimizer), saved, order)
        train(model, optimizer, range(3, 6))
        assert_identical(snapshot(model, optimizer), expected, order)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_three_steps_and_three_more_equal_six_in_one_process(precision, tmp_path):
    resume(precision, tmp_path)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_three_steps_and_three_more_equal_six_on_two_ranks(ranks, precision, tmp_path):
    ranks(2).run(resume, precision, tmp_path)
