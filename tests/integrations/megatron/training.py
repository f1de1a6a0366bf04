"""A small GPT under Megatron's own schedules. Import it only inside a rank: it patches torch."""

import functools
import zlib

import torch

from tests.integrations.megatron import on_cpu

on_cpu.install()

from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core import optimizer as megatron_optimizers  # noqa: E402
from megatron.core.dist_checkpointing.strategies import fully_parallel  # noqa: E402
from megatron.core.dist_checkpointing.strategies import torch as torch_strategies  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402

SEQUENCE = 8
SAMPLES = 8  # in a global batch
RESHARDABLE = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}

_grid = None


def forget_arrangement():
    global _grid
    parallel_state.destroy_model_parallel()
    _grid = None


def arrange(tp=1, pp=1, chunks=1, ep=1, cp=1, instances=1):
    global _grid
    if _grid != (tp, pp, chunks, ep, cp, instances):
        forget_arrangement()
        parallel_state.initialize_model_parallel(
            tp,
            pp,
            chunks if chunks > 1 else None,
            context_parallel_size=cp,
            expert_model_parallel_size=ep,
            num_distributed_optimizer_instances=instances,
        )
        torch.distributed.barrier()  # or a fast rank may destroy a group to which another is still connecting
        _grid = tp, pp, chunks, ep, cp, instances


def build_model(
    *, tp=1, pp=1, chunks=1, ep=1, instances=1, dtype=torch.float32, distributed=True, overlap=True, seed=0,
    hidden=16, vocabulary=40, layers=None, model=None, ddp=None, freeze=None, tag=None,
):  # fmt: skip
    """This rank's chunks, wrapped in Megatron's DDP. `model` and `ddp` hold further fields of the two configs."""
    arrange(tp, pp, chunks, ep, instances=instances)
    config = TransformerConfig(
        num_layers=layers or 2 * chunks,
        hidden_size=hidden,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        init_method_std=0.2,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
        expert_model_parallel_size=ep,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        overlap_p2p_comm=chunks > 1,  # with batched sends, two interleaved stages mix up their tensors
        batch_p2p_comm=chunks == 1,
        **{"finalize_model_grads_func": finalize_model_grads, **(model or {})},
    )
    ddp_config = DistributedDataParallelConfig(
        **{
            "grad_reduce_in_fp32": True,
            "use_distributed_optimizer": distributed,
            "num_distributed_optimizer_instances": instances,
            "overlap_grad_reduce": overlap,
            "overlap_param_gather": overlap and distributed,
            "bucket_size": 6 * hidden**2,
            **(ddp or {}),
        }
    )
    stage = parallel_state.get_pipeline_model_parallel_rank()
    wrapped = []
    for index in range(chunks):
        torch.manual_seed(zlib.crc32(bytes([seed, stage, index])))
        module = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
            vocab_size=vocabulary,
            max_sequence_length=SEQUENCE,
            pre_process=(stage, index) == (0, 0),
            post_process=(stage, index) == (pp - 1, chunks - 1),
            share_embeddings_and_output_weights=True,
            vp_stage=index if chunks > 1 else None,
        )
        for name, param in module.named_parameters():
            param.requires_grad_(not (freeze and freeze(name)))
            if tag is not None:
                tag(name, param)
        module = module if dtype == torch.float32 else Float16Module(config, module)
        wrapped.append(DistributedDataParallel(config, ddp_config, module, disable_bucketing=index > 0))

    def per_chunk(method):
        return [getattr(chunk, method) for chunk in wrapped] if chunks > 1 else getattr(wrapped[0], method)

    if overlap:
        config.no_sync_func = per_chunk("no_sync")
    if ddp_config.align_param_gather:
        config.grad_sync_func, config.param_sync_func = per_chunk("start_grad_sync"), per_chunk("start_param_sync")
    return wrapped


def optimizer_config(chunks, **fields):
    config = chunks[0].config
    # Adam hides a wrong factor in the gradient, unless eps is about as large as the gradient.
    defaults = {"lr": 1e-2, "min_lr": 1e-3, "adam_eps": 1e-3, "weight_decay": 0.1, "clip_grad": 0.5}
    return megatron_optimizers.OptimizerConfig(
        **{
            "bf16": config.bf16,
            "fp16": config.fp16,
            "params_dtype": config.params_dtype,
            "use_distributed_optimizer": chunks[0].ddp_config.use_distributed_optimizer,
            "overlap_param_gather": chunks[0].ddp_config.overlap_param_gather,
            "log_num_zeros_in_grad": True,
            **defaults,
            **fields,
        }
    )


class Job:
    """A model and an optimizer: Megatron's own, or ours if `ours` holds our keywords."""

    def __init__(self, ours=None, optimizer=None, arguments=None, **model):
        self.chunks = build_model(**model)
        self.vocabulary = model.get("vocabulary", 40)
        config = optimizer_config(self.chunks, **(optimizer or {}))
        build = megatron_optimizers.get_megatron_optimizer
        if ours is not None:
            from fused_dist_adam.integrations.megatron import get_megatron_optimizer as build
        self.optimizer = build(config, self.chunks, **(arguments or {}), **(ours or {}))
        self.chunks[0].config.grad_scale_func = self.optimizer.scale_loss
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.0, config.lr, config.min_lr, 0, 20, "linear", 0.1, 0.1, 20, "constant"
        )
        self.steps = 0

    def backward(self):
        """Leave this step's gradients in the buffers, and return the loss, or 0 before the last stage."""
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        generator = torch.Generator().manual_seed(self.steps)
        batch = torch.randint(self.vocabulary, (SAMPLES, SEQUENCE + 1), generator=generator)
        group = parallel_state.get_data_parallel_group()
        mine = batch[group.rank() :: group.size()].chunk(2)
        results = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(mine) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(mine),
            seq_length=SEQUENCE,
            micro_batch_size=len(mine[0]),
            forward_only=False,
        )
        return sum(result["loss"] for result in results) / len(mine)

    def update(self):
        success, norm, zeros = self.optimizer.step()
        self.scheduler.step(int(success))
        self.steps += 1
        return success, norm, zeros

    def train(self, steps):
        """Returns (loss, success, norm, zeros) for each step."""
        return [(self.backward(), *self.update()) for _ in range(steps)]

    def parameters(self):
        return {f"{i}.{name}": p for i, chunk in enumerate(self.chunks) for name, p in chunk.named_parameters()}

    def weights(self):
        for chunk in self.chunks:
            if chunk.use_forward_hook:
                chunk.start_param_sync(force_sync=True)
        return {name: param.detach().clone() for name, param in self.parameters().items()}

    def sharded_state(self, loading, metadata=RESHARDABLE):
        metadata = {**metadata, "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {f"model{i}": chunk.module.sharded_state_dict(metadata=metadata) for i, chunk in enumerate(self.chunks)}
        state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        return state

    def save(self, folder, metadata=RESHARDABLE, parallel=False):
        self.weights()
        folder.mkdir(exist_ok=True)
        strategy = torch_strategies.TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=1)
        if parallel:
            strategy = fully_parallel.FullyParallelSaveStrategyWrapper(strategy, self.chunks[0].dp_cp_group)
        progress = {"steps": self.steps, "scheduler": self.scheduler.state_dict()}
        dist_checkpointing.save({**self.sharded_state(False, metadata), **progress}, str(folder), strategy)

    def load(self, folder, metadata=RESHARDABLE, parallel=False):
        strategy = torch_strategies.TorchDistLoadShardedStrategy()
        if parallel:
            strategy = fully_parallel.FullyParallelLoadStrategyWrapper(strategy, self.chunks[0].dp_cp_group)
        state = dist_checkpointing.load(self.sharded_state(True, metadata), str(folder), strategy)
        for index, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{index}"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        self.steps = state["steps"]


def _forward(batches, model):
    tokens = next(batches)
    mask = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1)
    output = model(tokens[:, :-1], torch.arange(SEQUENCE)[None], mask, labels=tokens[:, 1:])
    return output, functools.partial(_loss, model.config.calculate_per_token_loss)


def _loss(per_token, losses):
    report = {"loss": losses.mean().item()}
    return (losses.sum(), torch.tensor(losses.numel()), report) if per_token else (losses.mean(), report)
