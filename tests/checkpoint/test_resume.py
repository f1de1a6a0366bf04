import pytest
import torch

from fused_dist_adam import AdamW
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
@pytest.mark.slow
def test_three_steps_and_three_more_equal_six_on_two_ranks(ranks, precision, tmp_path):
    ranks(2).run(resume, precision, tmp_path)


def test_parameters_with_dtypes_of_their_own_get_them_back(ranks):
    def script():
        def make():
            model, optimizer = build(bucket_cap_mb=1)
            optimizer.init_params([model.cube], dtype=torch.bfloat16)
            optimizer.init_params([model.prime], dtype=torch.float16, param_sync_dtype=torch.bfloat16)
            return model, optimizer

        first, second = make(), make()
        train(*first, range(2))
        saved = snapshot(*first)
        second[0].load_state_dict(saved["model"])
        second[1].load_state_dict(saved["optimizer"])
        for run in (first, second):
            train(*run, [2])
        assert_identical(snapshot(*second), snapshot(*first))
        return [saved["optimizer"]["state"][index]["exp_avg"].dtype for index in (0, 1, 6)]

    assert ranks(2).run(script)[0] == [torch.float16, torch.bfloat16, torch.float32]


def test_a_save_and_a_load_between_backward_and_step_change_nothing(ranks):
    expected = snapshot(*trained("remainders", steps=4))

    def script():
        model, optimizer = trained("remainders")
        model(3).backward()
        with torch.inference_mode():
            for sharded in (False, True):
                optimizer.load_state_dict(optimizer.state_dict(sharded))
        optimizer.step()
        assert_identical(snapshot(model, optimizer), expected)

    ranks(2).run(script)


def test_a_large_parameter_with_scaled_state_and_remainders_is_saved_as_its_values():
    def make():
        param = torch.nn.Parameter(torch.ones(150_001, dtype=torch.bfloat16))
        return param, AdamW([param], eps=1e-4, dtype=torch.float16, with_scaled_states=True)

    (param, optimizer), (other, loaded) = make(), make()
    grad = torch.logspace(-8, 0, len(param)).bfloat16()
    param.backward(grad)
    optimizer.step()
    saved, wide = optimizer.state_dict(), grad.float()
    torch.testing.assert_close(saved["state"][0]["exp_avg"], wide / 10, rtol=1e-3, atol=0)
    master = 1 - 1e-5 - 1e-3 * wide / (wide + 1e-4)
    torch.testing.assert_close(saved["state"][0]["master_param"], master, rtol=2e-6, atol=0)
    loaded.load_state_dict(saved)
    assert_identical(dict(loaded.state[other]), dict(optimizer.state[param]))
