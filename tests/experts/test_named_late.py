"""An expert that is named after an optimizer has broadcast it gets its own values back, unless the others were used."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.flop_counter import FlopCounterMode

from fused_dist_adam import AdamW
from tests.experts.test_own_parameters import alone
from tests.harness import rank

X = torch.ones(2, 80)
HOWS = ["group", "second optimizer", "optimizer on one rank", "wrapper"]


def new_model(seed=0):
    """The expert, in the middle, has more elements than a sample takes."""
    torch.manual_seed(seed + rank())
    return nn.Sequential(*(nn.Linear(80, 80) for _ in range(3)))


def shared(model):
    return [*model[0].parameters(), *model[2].parameters()]


def scripted(model):
    with warnings.catch_warnings(action="ignore"):  # deprecated
        return torch.jit.script(model)


def name_and_train(how, model, optimizer, outcome):
    """Returns the expert's weight as it was just after naming."""
    group = {"params": model[1].parameters(), "process_group": alone()}
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"] * (how == "wrapper"))
    made = {
        "group": lambda: optimizer.add_param_group(group),
        "second optimizer": lambda: AdamW([group]),
        "optimizer on one rank": lambda: AdamW(model[1].parameters(), process_group=alone()),
        "wrapper": lambda: DDP(model),
    }[how]()
    weight = model[1].weight.detach().clone()
    with outcome:
        (made if how == "wrapper" else model)(X).sum().backward()
        optimizer.step()
    return weight


def refusal():
    return pytest.raises(RuntimeError, match=r"run, copied or edited.*name the experts in the first one")


USES = {
    "the model": lambda model: model(X),
    "the expert": lambda model: model[1](X),
    "a copy": copy.deepcopy,
    "a compiled function": lambda model: torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(X),
    "vmap": lambda model: torch.vmap(model)(X),
}
EDITS = {
    "a rescaling": lambda model: model[1].weight.data.mul_(0.5),
    "noise": lambda model: model[1].weight.add_(torch.randn(80, 80) / 20),
    "one element": lambda model: model[1].weight.data[0, 1].zero_(),
}
USES |= EDITS
COMPILERS = [lambda model: torch.compile(model.forward, backend="eager")]
if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
    USES["a scripted model"] = lambda model: scripted(model)(X)
    COMPILERS.append(scripted)
NO_USES = {
    "another layer": lambda model: model[0](X),
    "a load, then the model": lambda model: (model[1].load_state_dict(new_model()[1].state_dict()), model(X)),
    "a conversion": lambda model: model[1].double().float(),
    "an uncompiled function": lambda model: torch.compiler.disable(torch.ones)(1),
}


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("between", [*USES, *NO_USES])
def test_naming_an_expert_after_a_use_of_the_first_ranks_values_raises(ranks, how, between):
    def script():
        model = new_model()
        optimizer = AdamW(shared(model))
        with torch.no_grad():
            (USES | NO_USES)[between](model)
        weight = name_and_train(how, model, optimizer, refusal() if between in USES else contextlib.nullcontext())
        assert between in EDITS or torch.equal(weight, new_model()[1].weight)

    ranks(2).run(script)


@pytest.mark.parametrize("make", COMPILERS)
@pytest.mark.parametrize("is_run_between", [False, True])
def test_code_that_was_compiled_before_the_optimizer_counts_only_if_it_is_run(ranks, make, is_run_between):
    def script():
        model = new_model()
        with torch.no_grad():
            (forward := make(model))(X)
            optimizer = AdamW(shared(model))
            if is_run_between:
                forward(X)
        name_and_train("group", model, optimizer, refusal() if is_run_between else contextlib.nullcontext())

    ranks(2).run(script)


@pytest.mark.parametrize("values", ["new", "its own, trained", "zeros"])
def test_values_that_the_script_has_given_an_expert_in_between_stay(ranks, values):
    def script():
        model, new = new_model(), new_model(seed=10)[1].weight
        given = {"new": new, "its own, trained": model[1].weight + new / 10, "zeros": new * 0}[values].detach()
        optimizer = AdamW(shared(model))
        model[1].weight.data.copy_(given)
        assert torch.equal(name_and_train("wrapper", model, optimizer, contextlib.nullcontext()), given)

    ranks(2).run(script)


def test_a_script_that_names_no_expert_does_not_notice_the_watch(ranks):
    def script():
        model, flops = new_model(), FlopCounterMode(display=False)
        packed = torch.randint(99, (8,), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        model.register_parameter("packed", nn.Parameter(packed, requires_grad=False))
        _optimizer = AdamW(shared(model))
        model[1].load_state_dict(new_model(seed=10 - rank())[1].state_dict())
        with flops:
            model(X)
        assert flops.get_total_flops() == 3 * 2 * 2 * 80 * 80
        torch.compile(lambda x: torch.compiler.disable(model[1])(x + 1), backend="eager")(X)

    ranks(2).run(script)


@pytest.mark.parametrize("between", USES)
def test_an_expert_that_the_first_optimizer_names_may_be_used_at_once(ranks, between):
    def script():
        model, expected = new_model(), new_model()
        optimizers = AdamW([{"params": model[1].parameters(), "process_group": alone()}]), AdamW(shared(model))
        for each in (model, expected):
            with torch.no_grad(), torch.random.fork_rng():
                USES[between](each)
        assert torch.equal(model[1].weight, expected[1].weight)
        model(X).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    ranks(2).run(script)
