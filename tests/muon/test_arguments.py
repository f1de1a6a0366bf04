"""How `MuonAdamW` divides a model, and what the two classes refuse."""

import logging

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from fused_dist_adam import Muon, MuonAdamW
from tests.harness import logged, rank

from .harness import assert_identical, descend, new_params


def chosen(optimizer):
    return {
        name: (group["extra_dims"] or "muon") if group["use_muon"] else "adamw" if group["weight_decay"] else "no decay"
        for group in optimizer.param_groups
        for name in group["param_names"]
    }


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(9, 8))
        self.class_token = nn.Parameter(torch.zeros(1, 1, 8))
        self.patch_positions = nn.Parameter(torch.zeros(1, 9, 8))
        self.tokens = nn.Embedding(11, 8)
        self.attention = nn.MultiheadAttention(8, 2, bias=False)
        self.convolution = nn.Conv2d(4, 8, 3, bias=False)
        self.depthwise = nn.Conv1d(8, 8, 3, groups=8, bias=False)
        self.norm = nn.LayerNorm((4, 8), bias=False)
        self.first, self.twin = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.twin.weight = self.first.weight
        self.as_wide_as_the_vocabulary = nn.Linear(8, 11, bias=False)
        self.decode = nn.Linear(11, 11, bias=False)


def test_a_model_is_divided_by_what_its_modules_are_and_the_choice_is_logged():
    with logged(logging.INFO) as lines:
        optimizer = MuonAdamW(Zoo())
    assert chosen(optimizer) == {
        **dict.fromkeys(["attention.in_proj_weight", "attention.out_proj.weight"], "muon"),
        "as_wide_as_the_vocabulary.weight": "muon",
        "convolution.weight": "flatten",
        **dict.fromkeys(["positions", "patch_positions", "tokens.weight", "depthwise.weight"], "adamw"),
        **dict.fromkeys(["first.weight", "decode.weight"], "adamw"),
        **dict.fromkeys(["class_token", "norm.weight", "first.bias"], "no decay"),
    }
    assert "Muon, flattened: convolution.weight" in lines
    assert [group["eps"] for group in optimizer.param_groups] == [1e-7, 1e-7, 1e-8, 1e-8]


def test_it_asks_for_a_head_that_it_cannot_find_and_takes_the_answers():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    with pytest.raises(ValueError, match=r'cannot find the output layer.*head=model.get_submodule\("2"\)'):
        MuonAdamW(model)
    for head, expected in [
        (model.get_submodule("2"), ["2.weight"]),
        ([model[0].weight, model[2]], ["0.weight", "2.weight"]),
        ((), []),
    ]:
        assert [name for name, rule in chosen(MuonAdamW(model, head=head)).items() if rule == "adamw"] == expected
    with pytest.raises(TypeError, match="not a str"):
        MuonAdamW(model, head="2")
    with pytest.raises(ValueError, match="holds none of the model's parameters"):
        MuonAdamW(model, head=nn.Linear(8, 8))
    model.get_output_embeddings = lambda: model[1]
    assert chosen(MuonAdamW(model))["1.weight"] == "adamw"


def linears(*names, width=8):
    return {name: nn.Linear(8, width, bias=False) for name in names}


def test_a_language_model_inside_another_keeps_its_head_from_muon():
    inner = nn.ModuleDict(linears("hidden", "lm_head", "embed_out"))
    inner.get_output_embeddings = lambda: inner.embed_out
    for own in linears("classifier"), {}:
        rules = chosen(MuonAdamW(nn.ModuleDict({"inner": inner} | own)))
        assert [name for name, rule in rules.items() if rule == "muon"] == ["inner.hidden.weight"]
    with pytest.raises(ValueError, match="cannot find the output layer"):
        MuonAdamW(nn.ModuleDict({"inner": inner} | linears("rewards")))


def test_a_hidden_layer_that_looks_like_a_head_does_not_pass_for_it():
    assert chosen(MuonAdamW(nn.ModuleDict(linears("first", "fc")))) == {"first.weight": "muon", "fc.weight": "adamw"}
    as_many_positions_as_features = {"positions": nn.Embedding(8, 8)} | linears("labels", width=3) | linears("hidden")
    for layers in linears("fc", "labels"), as_many_positions_as_features:
        with pytest.raises(ValueError, match="cannot find the output layer"):
            MuonAdamW(nn.ModuleDict(layers))


def test_a_parametrized_layer_is_treated_as_the_plain_one():
    layers = {
        "linear": weight_norm(nn.Linear(8, 8, bias=False)),
        "spectral": spectral_norm(nn.Linear(8, 8, bias=False)),
        "convolution": weight_norm(nn.Conv1d(8, 8, 3, bias=False)),
        "grouped": weight_norm(nn.Conv1d(8, 8, 3, groups=2, bias=False)),
        "table": weight_norm(nn.Embedding(9, 8)),
    }
    rules = chosen(MuonAdamW(nn.ModuleDict(layers), head=(), extra_dims="batch"))
    assert {name.split(".")[0]: rule for name, rule in rules.items() if rule != "no decay"} == {
        **dict.fromkeys(["linear", "spectral"], "batch"),  # of one matrix
        "convolution": "flatten",
        **dict.fromkeys(["grouped", "table"], "adamw"),
    }


def test_a_models_own_norm_with_a_row_for_each_head_is_no_matrix():
    class CohereLayerNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 8))

    assert chosen(MuonAdamW(CohereLayerNorm(), head=())) == {"weight": "no decay"}


def test_it_asks_what_a_stack_of_matrices_is():
    model = nn.ParameterDict({"experts": nn.Parameter(torch.zeros(4, 8, 8))})
    with pytest.raises(ValueError, match=r"'experts' has more than two dimensions.*extra_dims=\"batch\""):
        MuonAdamW(model, head=())
    assert chosen(MuonAdamW(model, head=(), extra_dims="batch")) == {"experts": "batch"}


def test_groups_say_use_muon_and_a_scheduler_drives_both():
    (matrix, vector), (alone, other) = (new_params([(8, 12), (12,)]) for _ in range(2))
    groups = [{"params": [matrix], "use_muon": True, "lr": 0.02}, {"params": [vector], "use_muon": False, "eps": 0.1}]
    optimizers = [
        MuonAdamW(groups, lr=0.01),
        Muon([alone], lr=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([other], lr=0.01, eps=0.1, weight_decay=0.1),
    ]
    for optimizer, params in zip(optimizers, ([matrix, vector], [alone, other], [alone, other]), strict=True):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(2):
            alone.grad = other.grad = None
            descend(optimizer, params, [step])
            schedule.step()
    assert_identical(matrix, alone)
    torch.testing.assert_close(vector, other)


@pytest.mark.parametrize(
    "given",
    [
        {"ns_coefficients": [["3e0", -4, 2], "(3, -4, 2)"], "ns_steps": "2", "row_splits": "[4, 2]"},
        {"ns_coefficients": numpy.array([3, -4, 2]), "ns_steps": numpy.int64(2), "row_splits": numpy.array([4, 2])},
        {"ns_coefficients": torch.tensor([[3.0, -4.0, 2.0]] * 2), "ns_steps": 2, "row_splits": [numpy.int64(4), 2]},
    ],
    ids=["text", "numpy", "tensor"],
)
def test_settings_from_a_file_or_an_array_train_as_plain_ones(given):
    descend(Muon(plain := matrix(), ns_coefficients=(3.0, -4.0, 2.0), ns_steps=2, row_splits=[4, 2]), plain, [0])
    descend(Muon(first := matrix(), **given), first, [0])
    group = {"params": (second := matrix()), "use_muon": True, "betas": [0.9, "0.999"], **given}
    descend(MuonAdamW([group], adjust_lr_fn=None), second, [0])
    assert_identical([first, second], [plain, plain])


@pytest.mark.parametrize(("name", "arguments"), [("OneCycleLR", (0.1, 9)), ("CyclicLR", (0.01, 0.1, 3))])
def test_a_scheduler_cycles_the_momentum_of_muons_groups_as_it_would_a_muons(name, arguments):
    def run(kind):
        params = matrix()
        optimizer = kind([{"params": params, "use_muon": True}], adjust_lr_fn=None)
        scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments, base_momentum=0.2)
        for step in range(5):
            descend(optimizer, params, [step])
            scheduler.step()
        optimizer.param_groups[0]["momentum"] = 0.1
        descend(optimizer, params, [5])
        return params

    assert_identical(run(MuonAdamW), run(Muon))


def test_a_live_group_is_copied_for_new_parameters_or_a_new_optimizer():
    optimizer = MuonAdamW([{"params": matrix(), "use_muon": use} for use in (True, False)], momentum=0.8, ns_eps=0.5)
    torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=9, max_momentum=0.9
    )  # it writes betas into every group
    optimizer.add_param_group(optimizer.param_groups[0] | {"params": matrix()})
    rebuilt = MuonAdamW([dict(group) for group in optimizer.param_groups])
    assert [(group["momentum"], group["eps"]) for group in rebuilt.param_groups[::2]] == [(0.9, 0.5)] * 2


@pytest.mark.parametrize("use_muon", [True, False])
def test_switching_use_muon_in_mid_run_is_refused(use_muon):
    optimizer = MuonAdamW([{"params": (params := matrix()), "use_muon": use_muon}])
    optimizer.param_groups[0]["use_muon"] = not use_muon
    with pytest.raises(ValueError, match="keeps the rule that it was built with"):
        descend(optimizer, params, [0])
    assert_identical(params, matrix())


def test_a_group_keeps_use_muon_when_it_loads_the_state_of_torchs_muon():
    optimizer = MuonAdamW([{"params": matrix(), "use_muon": True}])
    optimizer.load_state_dict(torch.optim.Muon(matrix()).state_dict())
    assert optimizer.param_groups[0]["use_muon"] is True


def matrix():
    return new_params([(6, 4)])


def marked():
    (param,) = matrix()
    param.tensor_model_parallel = True
    return [param]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Muon(new_params([(4,)])), "Muon updates matrices.*Give it to AdamW"),
        (lambda: Muon(new_params([(2, 3, 4)])), "its shape does not say which form a matrix"),
        (lambda: Muon(marked()), "split by tensor parallelism"),
        (lambda: Muon([nn.Parameter(torch.zeros(4, 6).T)], row_splits=2), "interleaved in memory"),
        (lambda: Muon(matrix(), row_splits=4), "row_splits=4 does not divide the 6 rows"),
        (lambda: Muon(matrix(), row_splits=[2, 2]), "does not divide the 6 rows"),
        (lambda: Muon(matrix(), row_splits=[6, 0]), "must be a number of equal parts"),
        (lambda: Muon(matrix(), extra_dims="conv"), "extra_dims='conv' is not supported"),
        (lambda: Muon(matrix(), adjust_lr_fn="rms"), "adjust_lr_fn='rms' is not supported"),
        (lambda: Muon(matrix(), lr=-1.0), "must be finite and not negative"),
        (lambda: Muon(matrix(), momentum=1.0), "below 1"),
        (lambda: Muon(matrix(), nesterov="false"), "must be True or False"),
        (lambda: Muon(matrix(), eps=torch.tensor(1e-7)), "must be a plain number"),
        (lambda: Muon(matrix(), ns_steps=100), "from 0 to 99"),
        (lambda: Muon(matrix(), ns_coefficients=(1.0, 2.0)), "must be three finite numbers"),
        (lambda: Muon(matrix(), ns_coefficients=[(1.0, 2.0, 3.0)] * 8), "pass ns_steps=8"),
        (lambda: Muon(matrix(), dtype=torch.float16, with_scaled_states=True), "without 8-bit or scaled state"),
        (lambda: Muon([{"params": matrix(), "use_muon": False}]), "use MuonAdamW"),
        (lambda: Muon([{"params": matrix(), "maximize": True}]), "maximize=True is not supported"),
        (lambda: MuonAdamW(matrix()), "takes the model itself, or groups"),
        (lambda: MuonAdamW([{"params": matrix(), "use_muon": False, "row_splits": 2}]), "row_splits has no effect"),
        (lambda: MuonAdamW([{"params": matrix(), "use_muon": True, "betas": (0.5, 0.5)}]), "betas has no effect"),
        (lambda: MuonAdamW([{"params": matrix(), "use_muon": False, "ns_eps": 1.0}]), "ns_eps has no effect"),
        (lambda: MuonAdamW([{"params": matrix(), "use_muon": True, "eps": 0.1, "ns_eps": 1.0}]), "its own eps"),
        (lambda: MuonAdamW([{"params": matrix(), "use_muon": True}], head=()), "head= is for a model"),
    ],
    ids=lambda value: "" if callable(value) else value,
)
def test_bad_input_is_refused_when_the_optimizer_is_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("keyword", ["amsgrad", "low_bit", "distributed"])
def test_an_unknown_keyword_is_refused(keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        Muon(matrix(), **{keyword: True})


def test_ranks_that_differ_in_a_setting_all_raise_and_can_go_on(ranks):
    def script():
        with pytest.raises(ValueError, match="differ in ns_steps"):
            Muon(matrix(), ns_steps=4 + rank())
        optimizer = Muon(params := matrix())
        optimizer.param_groups[0]["row_splits"] = 2 + rank()
        with pytest.raises(RuntimeError, match="disagree on the hyperparameters"):
            descend(optimizer, params, [0])
        assert_identical(params, matrix())
        optimizer.param_groups[0]["row_splits"] = 4
        with pytest.raises(ValueError, match="does not divide the 6 rows"):
            optimizer.step()
        optimizer.param_groups[0]["row_splits"] = 2
        optimizer.step()
        assert not torch.equal(params[0], matrix()[0])
        dist.barrier()

    ranks(2).run(script)
