"""torchao's weights: those that wrap one plain tensor are trained, and any parameter at all may be frozen."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from fused_dist_adam import AdamW, AdamW8bit
from tests.fsdp.harness import mesh_of
from tests.harness import HYPER, TINY_BUCKETS, Net, Ours, Reference, batch, new_model, rank, train

pytestmark = pytest.mark.slow  # importing torchao takes seconds

WIDTH = 32


def torchao_model(kind, seed=0):
    from torchao import float8, quantize_
    from torchao.prototype import quantized_training as training

    model = new_model(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)), seed)
    if kind == "float8":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return float8.convert_to_float8_training(model, config=config)
    configs = {
        "int8": training.Int8MixedPrecisionTrainingConfig,
        "bitnet": training.bitnet_training,
        "quantized": training.int8_weight_only_quantized_training,
    }
    quantize_(model, configs[kind]())
    return model


def values(param):
    local = param._local_tensor if hasattr(param, "_local_tensor") else param
    return getattr(local, "_tensor", getattr(local, "_data", local)).detach().clone()


class Run:
    def __init__(self, kind, setup, make_optimizer, seed=0):
        self.setup, self.model = setup, torchao_model(kind, seed)
        if setup == "fsdp":
            for module in self.model[0], self.model:
                fully_shard(module, mesh=mesh_of("fsdp"))
        is_ours = make_optimizer is not torch.optim.AdamW
        wraps = setup == "ddp" or (setup in ("sharded", "full") and not is_ours)
        self.forward = DistributedDataParallel(self.model) if wraps else self.model
        options = TINY_BUCKETS | {"grad_mode": setup} if is_ours and setup in ("sharded", "full") else {}
        self.optimizer = make_optimizer(self.model.parameters(), **HYPER | options)

    def train(self, steps):
        for step in steps:
            self.compute_scales()
            inputs = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank()))
            (self.forward(inputs) - 1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return [values(param) for param in self.model.parameters()]

    def compute_scales(self):
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp
        from torchao.prototype.quantized_training import precompute_bitnet_scale_for_fsdp

        if self.setup == "fsdp":
            precompute_float8_dynamic_scale_for_fsdp(self.model)
            precompute_bitnet_scale_for_fsdp(self.model)

    def resume_from(self, other, folder):
        if self.setup == "fsdp":
            saved, loaded = (
                {"model": run.model.state_dict(), "optimizer": get_optimizer_state_dict(run.model, run.optimizer)}
                for run in (other, self)
            )
            dcp.save(saved, checkpoint_id=folder)
            wrapper = self.model[0].weight.to_local()
            with torch.serialization.safe_globals([type(wrapper), type(getattr(wrapper, "config", wrapper))]):
                dcp.load(loaded, checkpoint_id=folder)
            set_optimizer_state_dict(self.model, self.optimizer, loaded["optimizer"])
        else:
            torch.save(
                {"model": other.model.state_dict(), "optimizer": other.optimizer.state_dict()}, file := io.BytesIO()
            )
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            self.optimizer.load_state_dict(loaded["optimizer"])
        self.model.load_state_dict(loaded["model"])


@pytest.mark.parametrize("setup", ["alone", "sharded", "full", "ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["float8", "int8", "bitnet"])
def test_wrapped_weights_train_as_under_torchs_adamw_and_resume_bitwise(ranks, tmp_path, kind, setup):
    def script():
        theirs, ours = (Run(kind, setup, optimizer) for optimizer in (torch.optim.AdamW, AdamW))
        types = [type(param) for param in ours.model.parameters()]
        torch.testing.assert_close(ours.train(range(2)), theirs.train(range(2)))
        resumed = Run(kind, setup, AdamW, seed=1)
        resumed.resume_from(ours, tmp_path)
        final = ours.train(range(2, 4))
        torch.testing.assert_close(final, theirs.train(range(2, 4)))
        torch.testing.assert_close(resumed.train(range(2, 4)), final, rtol=0, atol=0)
        assert types == [type(param) for param in ours.model.parameters()]
        assert not ours.optimizer._engine.domain.placement.mirrored

    script() if setup == "alone" else ranks(2).run(script)


class Wrapper(torch.Tensor):
    """Its values are `inner * scale`. Every result is wrapped again, so its gradients are wrappers too."""

    def __new__(cls, inner, scale=1.0):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner, wrapper.scale = inner, scale
        return wrapper

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, size, stride):
        return Wrapper(tensors["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(func(args[0].inner), args[0].scale)
        result = func(*tree_map_only(cls, lambda each: each.inner * each.scale, args), **kwargs or {})
        if func._schema.is_mutable and isinstance(args[0], cls):
            args[0].inner.copy_(result / args[0].scale)
        return args[0] if func._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)


@pytest.mark.parametrize(("world", "mode"), [(1, "auto"), (2, "sharded"), (2, "full")])
def test_a_subclass_whose_gradients_are_wrapped_too(ranks, world, mode):
    def script():
        ours, theirs = nn.Parameter(Wrapper(torch.ones(300))), nn.Parameter(torch.ones(300))
        optimizers = AdamW([ours], **HYPER, grad_mode=mode), torch.optim.AdamW([theirs], **HYPER)
        for _ in range(3):
            (ours * ours).sum().mul(1 + rank()).backward()
            (theirs * theirs).sum().mul((1 + world) / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(ours.inner, theirs.detach())

    ranks(world).run(script)


def test_a_trainable_subclass_that_holds_its_values_in_another_form_is_refused_by_name(ranks):
    def script():
        with pytest.raises(ValueError, match=r"'0\.weight' is a Int8QuantizedTrainingLinearWeight.*freeze it"):
            AdamW(torchao_model("quantized").named_parameters())
        with pytest.raises(ValueError, match=r"'scaled' is a Wrapper"):
            AdamW([("scaled", nn.Parameter(Wrapper(torch.ones(3), scale=1.0 + rank())))])

    ranks(2).run(script)


def int8_weight():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layer := nn.Linear(13, 13), Int8WeightOnlyConfig())
    return layer.weight


FROZEN = {
    "float8": lambda: torch.randn(13, 13).to(torch.float8_e4m3fn),
    "torchao": int8_weight,
    "scaled": lambda: Wrapper(torch.randn(13, 13), scale=2.0),
    "complex": lambda: torch.randn(13, 13, dtype=torch.complex64),
    "sparse": lambda: torch.eye(13).to_sparse(),
    "expanded": lambda: torch.randn(13).expand(13, 13),
}


class Lora(Net):
    def __init__(self, kind):
        super().__init__(depth=2)
        self.kind, self.base = kind, nn.Parameter(FROZEN[kind](), requires_grad=False)

    def forward(self, x):
        if self.kind == "torchao":
            return super().forward(nn.functional.linear(x, self.base))
        base = self.base.abs() if self.kind == "complex" else self.base.to_dense().float()
        product = x @ base
        return super().forward(product.inner if isinstance(product, Wrapper) else product)


@pytest.mark.parametrize("kind", FROZEN)
@pytest.mark.parametrize(("world", "mode"), [(1, "auto"), (2, "sharded"), (2, "full")])
def test_adapters_over_a_frozen_base_of_any_kind_train_and_resume(ranks, world, mode, kind):
    def script():
        ours = Ours(new_model(lambda: Lora(kind), seed=rank()), nn.Module.parameters, {"grad_mode": mode})
        reference = Reference(new_model(lambda: Lora(kind)), nn.Module.parameters, {})
        reference.model._ddp_params_and_buffers_to_ignore = ["base"]
        for run in ours, reference:
            train(run, 2)
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            train(run, 2)
        torch.testing.assert_close(ours.model.layers.state_dict(), reference.model.layers.state_dict())
        assert ours.optimizer.memory_report()["weights"] > 0 and ours.optimizer.state_dict(sharded=True)["state"]

    ranks(world).run(script)


@pytest.mark.parametrize("kind", ["float8", "complex", "expanded"])
@pytest.mark.parametrize(("world", "mode"), [(1, "auto"), (2, "sharded"), (2, "full")])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_such_a_base_is_refused_by_name_when_one_rank_gives_it_a_gradient(ranks, world, mode, kind):
    def script():
        ours = Ours(new_model(lambda: Lora(kind)), nn.Module.named_parameters, {"grad_mode": mode})
        train(ours, 2)
        ours.model.base.requires_grad_(rank() == world - 1)
        with pytest.raises(RuntimeError, match=r"'base' got a gradient.*Keep it frozen"):
            ours.model(batch(0)).backward()
            ours.optimizer.step()
        ours.model.base.requires_grad_(False)
        ours.optimizer.zero_grad()
        before = ours.model.layers[0].bias.clone()
        train(ours, 1)
        assert not torch.equal(before, ours.model.layers[0].bias)

    ranks(world).run(script)


def test_in_one_process_a_float8_base_is_converted_and_unfrozen():
    runs = [kind(new_model(lambda: Lora("float8")), nn.Module.parameters, {}) for kind in (Ours, Reference)]
    for run in runs:
        train(run, 3)
        run.model.base.data = run.model.base.data.float()
        run.model.base.requires_grad_()
        train(run, 2)
    torch.testing.assert_close(*(run.model.state_dict() for run in runs))


def test_8_bit_state_accepts_a_frozen_float64_parameter():
    frozen, weight = nn.Parameter(torch.ones(3, dtype=torch.float64), False), nn.Parameter(torch.ones(3))
    optimizer = AdamW8bit([frozen, weight], lr=0.5, weight_decay=0)
    (frozen * weight).sum().backward()
    optimizer.step()
    assert weight.tolist() == pytest.approx([0.5] * 3)
