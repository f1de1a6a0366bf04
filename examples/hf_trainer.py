"""Hugging Face's Trainer with sharded state and gradients. Running it again resumes from its last checkpoint.

torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py FOLDER
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

from fused_dist_adam.integrations.huggingface import ShardedTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 32, 32)
set_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)

trainer = ShardedTrainer(
    model=LlamaForCausalLM(config),
    args=TrainingArguments(
        args.folder,
        max_steps=args.steps,
        learning_rate=3e-3,
        weight_decay=0.1,
        gradient_accumulation_steps=2,
        logging_steps=20,
        save_steps=40,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    optimizer_options={"grad_mode": "sharded", "shard_accumulation": True},
)
trainer.train(resume_from_checkpoint=any(args.folder.glob("checkpoint-*")))
