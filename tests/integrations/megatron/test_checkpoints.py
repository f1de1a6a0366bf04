"""Saving and resuming through Megatron's dist_checkpointing."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint

from tests.integrations.megatron.compare import EXPERTS, SWIGLU, assert_same_records, job

SWIGLU_EXPERTS = {"ep": 2, "model": {**EXPERTS, **SWIGLU}}

pytestmark = pytest.mark.framework


def read(folder):
    """Every tensor of a checkpoint, whole, by torch's own reader."""
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, checkpoint.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def train_and_save(folder, ours, saving=None, **settings):
    """Returns the records of the steps that a resumed job should repeat."""
    subject = job(ours, **settings)
    subject.train(2)
    subject.save(folder, **(saving or {}))
    return subject.train(2)


def resume(folder, ours, loading=None, again=None, **settings):
    subject = job(ours, seed=1, **settings)
    subject.load(folder, **(loading or {}))
    if again is not None:
        subject.save(again)
    return subject.train(2)


def mean_records(results):
    """The records of a job whose data-parallel ranks saw different samples. Only last stages have a loss."""
    records = []
    for step in zip(*results, strict=True):
        losses = [record[0] for record in step if record[0]]
        records.append((sum(losses) / len(losses), *step[0][1:]))
    return records


def test_a_checkpoint_of_an_earlier_release_resumes(ranks):
    """Release 0.1.0 saved it after two steps. Megatron's own optimizer, run from the start, is the reference."""
    folder = Path(__file__).parents[2] / "checkpoint" / "fixtures" / "release-0.1.0" / "megatron"
    model = {"hidden": 8, "vocabulary": 8, "layers": 1, "dtype": torch.bfloat16}
    expected = mean_records(ranks(2).run(lambda: job(**model).train(4)[2:]))
    assert_same_records(mean_records(ranks(2).run(resume, folder, {}, **model)), expected, torch.bfloat16)


@pytest.fixture(scope="module")
def saved_at_dp_2(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, mean_records(ranks(2).run(train_and_save, folder, {}, model=SWIGLU))


@pytest.mark.parametrize(
    ("size", "ours", "layout"),
    [
        (2, {}, {"tp": 2}),
        (2, {}, {"pp": 2}),
        (4, {}, {"tp": 2, "distributed": False}),
        (4, {"distributed_size": 2}, {"loading": {"parallel": True}}),
    ],
    ids=["tp", "pp", "tp-dp-plain", "replicas"],
)
def test_saved_at_dp_2_and_resumed_in_another_layout(ranks, saved_at_dp_2, size, ours, layout):
    folder, expected = saved_at_dp_2
    assert_same_records(mean_records(ranks(size).run(resume, folder, ours, model=SWIGLU, **layout)), expected)


@pytest.mark.parametrize(
    ("ours", "settings"),
    [
        ({"distributed_size": 2}, {"dtype": torch.bfloat16, "distributed": False}),
        (
            {},
            {
                "dtype": torch.float16,
                "pp": 2,
                "chunks": 2,
                "optimizer": {"initial_loss_scale": 8.0, "loss_scale_window": 1},
            },
        ),
        ({"distributed_size": 2}, {"dtype": torch.bfloat16, **SWIGLU_EXPERTS}),
    ],
    ids=["bf16-plain", "fp16-interleaved", "bf16-experts"],
)
def test_a_resumed_run_repeats_the_uninterrupted_one_exactly(ranks, tmp_path, ours, settings):
    options = {"parallel": True, "metadata": {"distrib_optim_sharding_type": "dp_reshardable"}}  # pretrain()'s default
    expected = ranks(4).run(train_and_save, tmp_path, ours, options, **settings)
    assert ranks(4).run(resume, tmp_path, ours, options, **settings) == expected


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"dtype": torch.bfloat16, "model": SWIGLU}, {"tp": 2}),
        ({**SWIGLU_EXPERTS, "optimizer": {"decoupled_lr": 3e-2}}, {"pp": 2}),
    ],
    ids=["bf16", "experts"],
)
def test_megatrons_own_checkpoint_loads_and_is_written_again_alike(ranks, tmp_path, saved, loaded):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    expected = mean_records(ranks(4).run(train_and_save, theirs, None, overlap=False, **saved))
    records = mean_records(ranks(4).run(resume, theirs, {}, again=ours, **saved, **loaded))
    assert_same_records(records, expected, saved.get("dtype", torch.float32))
    # A remainder cannot hold half a bf16 step upwards, so a master that Megatron rounded down from a tie loses a bit.
    torch.testing.assert_close(read(ours), read(theirs), rtol=2**-23, atol=0)


def test_a_run_resumes_with_or_without_a_gather_that_overlaps_the_step(ranks, tmp_path):
    overlapped = {
        "pp": 2,
        "chunks": 2,
        "ddp": {"align_param_gather": True},
        "optimizer": {"overlap_param_gather_with_optimizer_step": True},
    }
    first, second = tmp_path / "first", tmp_path / "second"
    expected = mean_records(ranks(4).run(train_and_save, first, {}, **overlapped))
    assert_same_records(mean_records(ranks(4).run(resume, first, {}, again=second, layers=4)), expected)
    assert_same_records(mean_records(ranks(4).run(resume, second, {}, **overlapped)), expected)


def test_state_that_megatron_shifted_while_saving_is_refused(ranks, tmp_path):
    def is_refused(folder):
        subject = job({}, seed=1, model=SWIGLU)
        try:
            subject.load(folder)
        except ValueError as error:
            assert "optimizer state is damaged" in str(error)
            key = "embedding.word_embeddings.weight"
            (weight,) = (weight for name, weight in subject.weights().items() if name.endswith(key))
            assert torch.equal(weight, read(folder)[key])  # the model alone has loaded
            return True
        return False

    for overlap in (False, True):  # megatron-core 0.16 forgets the padding between buckets
        folder = tmp_path / str(overlap)
        ranks(2).run(train_and_save, folder, None, overlap=overlap, model=SWIGLU)
        saved, key = read(folder), "embedding.word_embeddings.weight"
        is_damaged = not torch.equal(saved[key], saved[f"optimizer.state.param.{key}"])
        assert ranks(2).run(is_refused, folder) == [is_damaged] * 2


def test_megatrons_own_optimizer_loads_ours(ranks, tmp_path):
    def run():
        subject = job({}, **SWIGLU_EXPERTS)
        subject.train(2)
        numbered = {"distrib_optim_sharding_type": "fully_reshardable"}  # keys then start with their link's number
        subject.save(tmp_path / "ours", numbered)
        peer = job(seed=1, overlap=False, **SWIGLU_EXPERTS)
        peer.train(1)  # without Apex, it can describe its state only once it has some
        for link in peer.optimizer.chained_optimizers:  # and it looks for a step count among each parameter's tensors
            setter = link._set_main_param_and_optimizer_states
            link._set_main_param_and_optimizer_states = lambda p, state, setter=setter: setter(p, {**state, "step": 2})
        peer.load(tmp_path / "ours", numbered)
        peer.save(tmp_path / "theirs", numbered)

    ranks(4).run(run)
    torch.testing.assert_close(read(tmp_path / "theirs"), read(tmp_path / "ours"), rtol=0, atol=0)


def test_a_vocabulary_that_is_padded_further_resumes_with_zeros(ranks, tmp_path):
    ranks(2).run(train_and_save, tmp_path / "narrow", {})
    ranks(2).run(resume, tmp_path / "narrow", {}, again=tmp_path / "wide", tp=2, vocabulary=48, dtype=torch.bfloat16)
    for key in ("param", "exp_avg"):
        narrow, wide = (
            read(tmp_path / name)[f"optimizer.state.{key}.embedding.word_embeddings.weight"]
            for name in ("narrow", "wide")
        )
        torch.testing.assert_close(wide, torch.cat([narrow, torch.zeros(8, 16)]), rtol=2**-23, atol=0)


@pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "plain"])
def test_a_tiny_model_of_mixed_dtypes_steps_and_saves_though_some_ranks_own_nothing(ranks, tmp_path, distributed):
    ranks(4).run(train_and_reload_tiny_model, str(tmp_path), distributed)


def train_and_reload_tiny_model(folder, distributed):
    from tests.integrations.megatron import training

    training.arrange()
    from megatron.core.transformer.module import MegatronModule

    from fused_dist_adam.integrations.megatron import get_megatron_optimizer

    results = []
    for build in (training.megatron_optimizers.get_megatron_optimizer, get_megatron_optimizer):
        model = MegatronModule(
            training.TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, bf16=True)
        )
        model.vector = torch.nn.Parameter(torch.tensor([1, 2, 3], dtype=torch.bfloat16))
        model.scalar, model.unused = torch.nn.Parameter(torch.tensor(2.0)), torch.nn.Parameter(torch.ones(2, 2))
        wrapping = training.DistributedDataParallelConfig(
            use_distributed_optimizer=distributed, grad_reduce_in_fp32=True
        )
        chunk = training.DistributedDataParallel(model.config, wrapping, model)
        optimizer = build(training.optimizer_config([chunk]), [chunk])
        for _ in range(3):
            chunk.zero_grad_buffer()
            optimizer.zero_grad()
            (model.vector.float() * model.scalar * dist.get_rank()).sum().backward()
            chunk.finish_grad_sync()
            norm = float(optimizer.step()[1])
        results.append((norm, copy.deepcopy(model.state_dict())))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)

    def state(loading):
        weights = model.sharded_state_dict(metadata={"dp_cp_group": chunk.dp_cp_group})
        return {"optimizer": optimizer.sharded_state_dict(weights, is_loading=loading)}

    training.dist_checkpointing.save(state(False), folder)
    optimizer.step()
    optimizer.load_state_dict(training.dist_checkpointing.load(state(True), folder)["optimizer"])
    torch.testing.assert_close(model.state_dict(), results[1][1], rtol=0, atol=0)
    assert optimizer.state_dict()["optimizer"]["param_groups"][0]["step"] == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_writer_that_keeps_the_first_saves_device_tensors_writes_the_latest_state(ranks, dtype):
    def left_on_device(subject):
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        moved = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", lambda tensor: moved.append(tensor.clone()) or moved[-1])
            factories = nested_values(subject.sharded_state(loading=False)["optimizer"]["param_state"])
            saved = [piece.data for factory in factories for piece in factory.build()]
        on_host = {tensor.data_ptr() for tensor in moved}
        return [tensor for tensor in saved if tensor.untyped_storage().data_ptr() not in on_host]

    def run():
        subject = job({}, {"loss_scale": 1.0}, dtype=dtype)
        subject.train(1)
        kept = left_on_device(subject)
        subject.train(1)
        assert kept
        torch.testing.assert_close(kept, left_on_device(subject), rtol=0, atol=0)

    ranks(2).run(run)


def test_a_local_state_dict_fits_only_the_rank_that_saved_it(ranks):
    def run():
        subject = job({}, dtype=torch.bfloat16)
        subject.train(1)
        state = copy.deepcopy(subject.optimizer.state_dict())
        expected = subject.train(1)
        weights = subject.weights()

        first = [state]
        dist.broadcast_object_list(first)  # what a checkpoint written by rank 0 alone would hold
        with pytest.raises(ValueError, match=r"holds nothing for this rank's fragment .* use sharded_state_dict"):
            subject.optimizer.load_state_dict(first[0])
        with pytest.raises(ValueError, match="not the state of a sharded optimizer"):
            subject.optimizer.load_state_dict({"state": {}, "param_groups": []} if dist.get_rank() else state)
        other_groups = copy.deepcopy(state)
        other_groups["optimizer"]["param_groups"].pop()
        with pytest.raises(ValueError, match="no parameter group with"):
            subject.optimizer.load_state_dict(other_groups)
        torch.testing.assert_close(subject.weights(), weights, rtol=0, atol=0)

        subject.optimizer.load_state_dict(state)  # the master weights restore the model's as well
        subject.steps = 1
        assert subject.train(1) == expected
        torch.testing.assert_close(subject.weights(), weights, rtol=0, atol=0)

    ranks(2).run(run)


def test_a_group_never_gets_the_learning_rate_of_another(ranks):
    def optimizer(key, **rates):
        from megatron.core.optimizer import ParamKey

        overrides = {ParamKey(name=f"*{name}*"): {key: rate} for name, rate in rates.items()}
        built = job({}, arguments={"config_overrides": overrides}).optimizer
        for group, rate in zip(built.param_groups[1:], rates.values(), strict=True):
            group[key] = rate  # the scheduler has overwritten "lr"
        return built

    def run():
        job()
        for key in ("lr", "max_lr"):
            saved = optimizer(key, mlp=0.02, embedding=0.05).state_dict()
            same = optimizer(key, mlp=0.02, embedding=0.05)
            same.load_state_dict(saved)
            assert [group[key] for group in same.param_groups[1:]] == [0.02, 0.05]
        with pytest.raises(ValueError, match="several parameter groups that are equally like"):
            optimizer("max_lr", mlp=0.015, embedding=0.04).load_state_dict(saved)
        with pytest.raises(ValueError, match="one parameter group for both"):
            same.load_state_dict(optimizer("max_lr").state_dict())

    ranks(2).run(run)


@pytest.mark.parametrize(("lr", "decoupled_lr"), [(2e-3, 3e-3), (3e-3, 1e-2)], ids=["a new rate", "swapped rates"])
def test_the_decoupled_group_is_found_again_when_the_config_has_other_rates(ranks, lr, decoupled_lr):
    def optimizer(lr, decoupled_lr):
        rates = {"lr": lr, "min_lr": lr / 10, "decoupled_lr": decoupled_lr, "decoupled_min_lr": decoupled_lr / 10}
        return job({}, rates).optimizer

    def run():
        first, resumed = optimizer(1e-2, 3e-3), optimizer(lr, decoupled_lr)
        resumed.load_state_dict(first.state_dict())
        assert [group["max_lr"] for group in resumed.param_groups] == [group["max_lr"] for group in first.param_groups]

    ranks(2).run(run)


@pytest.mark.parametrize("remainders", [True, False])
def test_master_weights_reload_from_the_model_or_from_a_finer_state_dict(ranks, remainders):
    def masters(subject):
        return {label: state["param"] for label, state in subject.optimizer.state_dict()["param_state"].items()}

    def assert_masters_are(subject, weights):
        for label, master in masters(subject).items():
            name, span = label.removeprefix("0.").rstrip("]").split("[")
            assert torch.equal(master, weights[name].flatten()[slice(*map(int, span.split(":")))].float())

    def run():
        subject = job({}, {"store_param_remainders": remainders}, dtype=torch.bfloat16)
        subject.train(1)
        rounded = {name.removeprefix("0.module.module."): weight for name, weight in subject.weights().items()}
        subject.optimizer.reload_model_params()
        assert_masters_are(subject, rounded)
        torch.manual_seed(0)
        finer = {name: torch.randn(weight.shape) for name, weight in rounded.items()}
        subject.optimizer.reload_model_params(state_dict={"model": finer})
        assert_masters_are(subject, finer)
        with pytest.raises(ValueError, match="has no tensor"):
            subject.optimizer.reload_model_params(state_dict={"model": {}})

    ranks(2).run(run)


def test_fragments_of_split_and_transposed_parameters_land_in_their_places(ranks):
    def run():
        from hypothesis import given, settings
        from hypothesis import strategies as st
        from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

        from fused_dist_adam.integrations.megatron.boxes import Boxes

        def factory(param, transform):
            def build(key, tensor, replica_id, flattened_range):
                return [
                    ShardedTensor.from_rank_offsets(
                        f"{key}.{index}", part, (0, 1, 2), replica_id=replica_id, prepend_axis_num=1
                    )
                    for index, part in enumerate(transform(tensor))
                ]

            return ShardedTensorFactory("weight", param, build, None, (0, 0, 3))

        @settings(max_examples=60, derandomize=True, deadline=None, database=None)
        @given(st.tuples(*[st.integers(1, 4)] * 3), st.permutations(range(3)), st.booleans(), st.data())
        def check(shape, order, copies, data):
            def transform(tensor):
                return [part.contiguous() if copies else part for part in tensor.view(shape).permute(order).chunk(2)]

            param = torch.arange(1.0, torch.Size(shape).numel() + 1)
            start = data.draw(st.integers(0, len(param) - 1))
            stop = data.draw(st.integers(start + 1, len(param)))
            entry = Boxes(factory(param, transform), start, stop, 0).factory("state.", param[start:stop])
            written = [torch.zeros(2, *part.shape) for part in transform(param)]
            for box in entry.build():
                assert box.replica_id == (0, 0, 0)
                place = tuple(slice(at, at + size) for at, size in zip(box.global_offset, box.local_shape, strict=True))
                written[int(box.key.removeprefix("state.weight."))][place] += box.data
            owned = param * ((param > start) & (param <= stop))
            torch.testing.assert_close([tensor[1] for tensor in written], transform(owned))
            assert torch.equal(entry.merge_fn([box.data for box in entry.build()]), param[start:stop])

        check()
        with pytest.raises(ValueError, match="does more than split and transpose"):
            Boxes(factory(torch.zeros(6), lambda tensor: [tensor[[0, 1, 3, 2, 4, 5]]]), 0, 3, 0)
        with pytest.raises(ValueError, match="exactly once"):
            Boxes(factory(torch.zeros(6), lambda tensor: [tensor[2:]]), 0, 3, 0)

    ranks(2).run(run)
