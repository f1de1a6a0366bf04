"""TRL's GRPO, with the optimizer's state off the device while the policy generates. Running it again resumes.

torchrun --standalone --nproc-per-node 2 examples/trl_grpo.py MODEL FOLDER

MODEL is a causal language model's name or folder, such as HuggingFaceTB/SmolLM2-135M-Instruct. Digits are rewarded.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from fused_dist_adam.integrations.huggingface import ShardedTrainer


class ShardedGRPOTrainer(ShardedTrainer, GRPOTrainer):
    def _generate_and_score_completions(self, inputs: Any) -> Any:
        with self.offloaded():  # generation, and the reward and reference models, get the state's memory
            return super()._generate_and_score_completions(inputs)


def share_of_digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    trainer = ShardedGRPOTrainer(
        model=args.model,
        reward_funcs=share_of_digits,
        args=GRPOConfig(
            args.folder,
            max_steps=args.steps,
            learning_rate=1e-5,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_generations=4,
            max_completion_length=16,
            save_steps=40,
            bf16=torch.cuda.is_available(),
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=Dataset.from_dict({"prompt": [f"{a} + {b} =" for a in range(10) for b in range(10)]}),
        optimizer_options={"grad_mode": "sharded"},  # or DDP's buckets would stay on the device
    )
    trainer.train(resume_from_checkpoint=any(args.folder.glob("checkpoint-*")))
