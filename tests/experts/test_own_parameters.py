"""Parameters that the script has marked as its rank's own are never overwritten or averaged."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from tests.harness import HYPER, TINY_BUCKETS, Net, batch, new_model, rank, world

OWN = ["layers.1.weight", "layers.1.bias", "layers.2.weight", "scale"]


@functools.cache
def alone():
    return [dist.new_group([each]) for each in range(world())][rank()]


def with_own_layers():
    model = new_model(seed=rank())
    model.layers[2].weight.requires_grad_(False)
    model.register_buffer("scale", torch.tensor(1.0 + rank()))
    return model


def ignoring(model):
    DDP._set_params_and_buffers_to_ignore_for_model(model, OWN)
    return model


def train(forward, optimizer, clip=None):
    for step in range(3):
        forward(batch(step), [0, 2, 3] if step == rank() else None).backward()
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()


def under_ddp_and_torch():
    model = ignoring(with_own_layers())
    train(DDP(model), torch.optim.AdamW(model.parameters(), **HYPER))
    return model.state_dict()


@pytest.mark.parametrize("grad_mode", ["auto", "sharded"])
@pytest.mark.parametrize("order", ["list wrapper optimizer", "list optimizer wrapper", "optimizer list wrapper"])
def test_what_ddp_ignores_stays_local(ranks, grad_mode, order):
    def script():
        model = with_own_layers()
        make = {
            "list": lambda: ignoring(model),
            "wrapper": lambda: DDP(model),
            "optimizer": lambda: AdamW(model.parameters(), **HYPER, **TINY_BUCKETS, grad_mode=grad_mode),
        }
        made = {name: make[name]() for name in order.split()}
        train(made["wrapper"], made["optimizer"])
        torch.testing.assert_close(model.state_dict(), under_ddp_and_torch())

    ranks(2).run(script)


def test_the_ignore_list_counts_without_a_wrapper(ranks, mode):
    def script():
        model = ignoring(with_own_layers())
        train(model, AdamW(model.parameters(), **HYPER, **TINY_BUCKETS, grad_mode=mode))
        torch.testing.assert_close(model.state_dict(), under_ddp_and_torch())

    ranks(2).run(script)


def test_an_ignore_list_that_comes_after_the_optimizer_and_no_wrapper_raises_and_loses_nothing(ranks):
    def script():
        model = with_own_layers()
        optimizer = AdamW(model.parameters())
        with pytest.raises(RuntimeError, match="before building the optimizer"):
            train(ignoring(model), optimizer)
        for name in OWN:
            torch.testing.assert_close(model.state_dict()[name], with_own_layers().state_dict()[name])

    ranks(2).run(script)


def test_weights_that_were_loaded_after_the_optimizer_are_not_taken_back(ranks):
    def script():
        model, loaded = with_own_layers(), new_model(seed=7 + rank()).layers[1]
        optimizer = AdamW(model.parameters())
        model.layers[1].weight.data.copy_(loaded.weight)
        DDP(ignoring(model))
        assert torch.equal(model.layers[1].weight, loaded.weight) and optimizer.state

    ranks(2).run(script)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.slow
def test_a_clip_that_differs_between_the_ranks_raises_and_its_advice_works(ranks, wrap):
    def script():
        model = ignoring(with_own_layers())
        forward, clip = DDP(model) if wrap else model, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with pytest.raises(RuntimeError, match='a parameter group with a "process_group"'):
            train(forward, AdamW(model.parameters()), clip)
        model.zero_grad()
        shared = [param for name, param in model.named_parameters() if name not in OWN]
        own = {"params": model.layers[1].parameters(), "process_group": alone()}
        norms = []
        train(forward, AdamW([{"params": shared}, own]), lambda: norms.append(clip().item()))
        return norms

    first, second = ranks(2).run(script)
    assert first == second


@pytest.mark.parametrize("options", [{}, {"grad_mode": "sharded"}, {"capturable": True}])
@pytest.mark.parametrize("wrap", [False, True])
def test_an_overflow_in_one_ranks_ignored_parameter_skips_the_step_on_all(ranks, wrap, options):
    def run(kind, wrap, overflows, **options):
        model, scaler = ignoring(with_own_layers()), torch.amp.GradScaler("cpu")
        forward, optimizer = DDP(model) if wrap else model, kind(model.parameters(), **HYPER, **options)
        for step in range(4):
            scaler.scale(forward(batch(step))).backward()
            if step == 1 and overflows:
                model.layers[1].bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), scaler.get_scale()

    def script():
        torch.testing.assert_close(run(AdamW, wrap, rank() == 1, **options), run(torch.optim.AdamW, True, True))

    ranks(2).run(script)


@pytest.mark.parametrize("second", [AdamW, torch.optim.AdamW])
def test_the_same_overflow_skips_the_step_of_two_optimizers_that_look_like_one(ranks, second):
    class Both:
        def __init__(self, *parts):
            self.parts = parts

        @property
        def param_groups(self):
            return [group for part in self.parts for group in part.param_groups]

        def step(self):
            for part in self.parts:
                part.step()

    def script():
        model, scaler = ignoring(with_own_layers()), torch.amp.GradScaler("cpu", init_scale=8.0)
        both = Both(AdamW(model.layers[0].parameters()), second(model.layers[1:].parameters()))
        before = copy.deepcopy(model.state_dict())
        scaler.scale(model(batch(0))).backward()
        model.layers[1].bias.grad[0] = torch.inf if rank() else 0
        scaler.step(both)
        scaler.update()
        torch.testing.assert_close((model.state_dict(), scaler.get_scale()), (before, 4.0))

    ranks(2).run(script)


@pytest.mark.parametrize("has_buffers", [False, True])
def test_a_module_that_adopts_the_models_dict_runs_its_own_forward(ranks, has_buffers):
    class Doubled(nn.Sequential):
        def __init__(self, other):
            vars(self).update(vars(other))

        def forward(self, x):
            return 2 * super().forward(x)

    def script():
        torch.manual_seed(rank())
        model, x = nn.Sequential(nn.Linear(3, 3), *[nn.BatchNorm1d(3)] * has_buffers), torch.randn(4, 3)
        _optimizer = AdamW(model.parameters())
        with torch.no_grad():
            torch.testing.assert_close(Doubled(model)(x), 2 * model(x))

    ranks(2).run(script)


def test_local_parameters_may_have_another_shape_on_each_rank(ranks):
    def script():
        model, codes = new_model(), nn.Parameter(torch.ones(300 * rank() + 5, 13))
        expected, expected_codes = copy.deepcopy(model), nn.Parameter(codes.detach().clone())
        groups = [{"params": model.parameters()}, {"params": [codes], "process_group": alone()}]
        optimizer = AdamW(groups, **HYPER, **TINY_BUCKETS)
        reference, wrapper = torch.optim.AdamW([*expected.parameters(), expected_codes], **HYPER), DDP(expected)
        for _ in range(3):
            model(codes).backward()
            wrapper(expected_codes).backward()
            expected_codes.grad /= world()
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        torch.testing.assert_close([codes, *model.parameters()], [expected_codes, *expected.parameters()])

    ranks(2).run(script)


@pytest.mark.parametrize("wrapper_first", [True, False])
def test_an_input_that_each_rank_optimizes_beside_a_wrapper_needs_a_process_group(ranks, wrapper_first):
    def attack(forward, make):
        delta = torch.zeros(5, 13, requires_grad=True)
        optimizer = make([delta])
        forward()(batch(0) + delta).backward()
        optimizer.step()
        return delta

    def script():
        wrapper = functools.cache(lambda: DDP(new_model()))
        if wrapper_first:
            wrapper()
        with pytest.raises(ValueError, match=r"belongs to no module.*process_group"):
            attack(wrapper, AdamW)
        wrapper.cache_clear()
        ours = attack(wrapper, functools.partial(AdamW, **HYPER, process_group=alone()))
        torch.testing.assert_close(ours, attack(wrapper, functools.partial(torch.optim.AdamW, **HYPER)))

    ranks(2).run(script)


@pytest.mark.slow
def test_a_loose_parameter_beside_a_wrapper_is_averaged_once_the_script_says_so(ranks):
    def script():
        wrapper, temperature = DDP(new_model()), nn.Parameter(torch.ones(()))
        with pytest.raises(ValueError, match=r"torch\.distributed\.group\.WORLD"):
            AdamW([*wrapper.parameters(), temperature])
        loose = {"params": [temperature], "process_group": dist.group.WORLD}
        train(lambda *args: temperature * wrapper(*args), AdamW([{"params": wrapper.parameters()}, loose], **HYPER))
        return temperature.item()

    first, second = ranks(2).run(script)
    assert first == second != 1


@pytest.mark.parametrize("mark", ["tensor_model_parallel", "allreduce", "stage"])
def test_a_parameter_that_looks_model_parallel_needs_a_process_group(ranks, mark):
    def script():
        model = new_model(seed=rank())
        stage = PipelineStage(model, rank(), 2, torch.device("cpu")) if mark == "stage" else None
        if stage is None:
            setattr(model.layers[1].weight, mark, mark != "allreduce")
        with pytest.raises(ValueError, match="process_group"):
            AdamW(model.parameters())
        AdamW(model.parameters(), process_group=alone())
        torch.testing.assert_close(model.state_dict(), new_model(seed=rank()).state_dict())

    ranks(2).run(script)


def test_a_marked_weight_outside_the_optimizer_is_left_alone(ranks):
    def script():
        model = new_model(seed=rank())
        model.layers[1].weight.allreduce = False
        model.layers[2].weight.requires_grad_(False).tensor_model_parallel = True
        optimizer = AdamW(model.layers[0].parameters())
        model(batch(0)).backward()
        optimizer.step()
        own = new_model(seed=rank())
        assert all(torch.equal(model.layers[at].weight, own.layers[at].weight) for at in (1, 2))
        return model.layers[1].weight.grad, model.layers[1].bias.grad

    first, second = ranks(2).run(script)
    assert not torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


def test_one_rank_alone_trains_a_probe_that_is_part_of_the_model(ranks):
    def script():
        model, group = new_model(lambda: Net(depth=5)), alone()
        optimizer = AdamW(model.layers[:3].parameters(), **TINY_BUCKETS)
        probe = None if rank() else AdamW(model.layers[4].parameters(), process_group=group)
        for step in range(3):
            model(batch(step), range(4)).backward()
            optimizer.step()
            if probe is not None:
                model(batch(step), [4]).backward()
                probe.step()
        return model.layers[3].weight.grad

    assert torch.equal(*ranks(2).run(script))


@pytest.mark.parametrize("how", ["group", "second optimizer"])
@pytest.mark.parametrize("history", ["lost", "named in time", "one seed", "trained as shared"])
def test_an_expert_that_is_named_after_training_began_raises_if_its_values_are_gone(ranks, how, history):
    def script():
        model = new_model(seed=0 if history == "one seed" else rank())
        late, own = model.layers[3], model.layers[3].weight.clone()
        late.requires_grad_(history == "trained as shared")
        experts = {"params": [*late.parameters()], "process_group": alone()}
        optimizer = AdamW([{"params": model.layers[:3].parameters()}] + [experts] * (history == "named in time"))
        train(model, optimizer)
        torch.optim.SGD(late.parameters(), lr=0.1).step()
        late.requires_grad_().zero_grad()
        refusal = pytest.raises(ValueError, match=r"even if it is frozen.* from one seed")
        with refusal if history == "lost" else contextlib.nullcontext():
            if how == "second optimizer":
                AdamW([experts])
            elif history != "named in time":
                optimizer.add_param_group(experts)
        assert torch.equal(late.weight, own) or history not in ("one seed", "named in time")

    ranks(2).run(script)


def test_each_rank_fine_tunes_alone_from_a_shared_model_with_a_frozen_layer(ranks):
    def script():
        models = new_model(seed=rank()), new_model(seed=rank())
        for model in models:
            model.layers[0].requires_grad_(False)
        ours, theirs = models
        train(ours, AdamW(ours.parameters(), **HYPER))
        train(ours, AdamW(ours.parameters(), **HYPER, process_group=alone()))
        train(DDP(theirs, find_unused_parameters=True), torch.optim.AdamW(theirs.parameters(), **HYPER))
        train(theirs, torch.optim.AdamW(theirs.parameters(), **HYPER))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    ranks(2).run(script)


@pytest.mark.parametrize("advice", ["alone", "world"])
def test_a_later_optimizer_does_not_overwrite_what_was_trained_on_fewer_ranks(ranks, advice):
    def script():
        model = new_model()
        train(model, AdamW(model.parameters(), process_group=alone()))
        own = model.layers[0].weight.clone()
        with pytest.raises(ValueError, match=r"has had an optimizer on only the ranks.*group\.WORLD"):
            AdamW(model.parameters())
        assert torch.equal(model.layers[0].weight, own)
        train(model, AdamW(model.parameters(), process_group=alone() if advice == "alone" else dist.group.WORLD))
        return model.layers[0].weight

    assert torch.equal(*ranks(2).run(script)) == (advice == "world")


def test_an_ignore_list_that_follows_an_optimizer_on_a_subgroup_loses_nothing(ranks):
    def script():
        model, pair = with_own_layers(), dist.new_subgroups(2)[0]
        _optimizer = AdamW(model.parameters(), process_group=pair)
        DDP(ignoring(model), process_group=pair)
        for name in OWN:
            torch.testing.assert_close(model.state_dict()[name], with_own_layers().state_dict()[name])

    ranks(4).run(script)
