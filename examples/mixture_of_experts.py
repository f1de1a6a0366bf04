"""Train a mixture of experts with one optimizer, in plain torch.

    torchrun --standalone --nproc-per-node 4 examples/mixture_of_experts.py --expert-ranks 2

The experts are divided among `--expert-ranks` ranks, which send each other tokens by all-to-all. The other ranks repeat
that. All ranks have the other weights, and each has its own data.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from fused_dist_adam import AdamW

WIDTH, EXPERTS, LAYERS = 32, 4, 2


class AllToAll(torch.autograd.Function):
    """Sends `sent[i]` rows to rank i of the group, and gets `received[i]` from it. Gradients go the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class MixtureOfExperts(nn.Module):
    """Each token goes to one expert. Without a `group`, this process has all of them."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.group = group
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, EXPERTS)
        experts = [
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(EXPERTS)
        ]
        count = EXPERTS // (group.size() if group else 1)
        first = count * (group.rank() if group else 0)
        self.experts = nn.ModuleList(experts[first : first + count])

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x)
        weights, chosen = self.router(tokens).softmax(-1).max(-1)
        chosen, order = chosen.sort(stable=True)
        results = self.apply_experts(tokens[order], chosen) if self.group is None else self.visit(tokens[order], chosen)
        return x + weights[:, None] * results[order.argsort()]

    def visit(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """Take the tokens, which are sorted by expert, to the ranks of their experts, and bring back the results."""
        count = len(self.experts)
        sent = torch.bincount(chosen // count, minlength=self.group.size())
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        sent, received = sent.tolist(), received.tolist()
        tokens, chosen = (AllToAll.apply(rows, sent, received, self.group) for rows in (tokens, chosen % count))
        return AllToAll.apply(self.apply_experts(tokens, chosen), received, sent, self.group)

    def apply_experts(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        results = tokens * 0  # a rank without tokens still has to take part in backward's all-to-alls
        for index, expert in enumerate(self.experts):
            if len(rows := (chosen == index).nonzero()[:, 0]):
                results = results.index_add(0, rows, expert(tokens[rows]))
        return results


def new_model(group: dist.ProcessGroup | None) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(MixtureOfExperts(group) for _ in range(LAYERS)), nn.Linear(WIDTH, 1))


def parameter_groups(model: nn.Module, same_experts: dist.ProcessGroup) -> list[dict]:
    named = list(model.named_parameters())
    return [
        {"params": [(name, param) for name, param in named if ".experts." not in name]},
        {"params": [(name, param) for name, param in named if ".experts." in name], "process_group": same_experts},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--expert-ranks", type=int, default=2, choices=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    mesh = init_device_mesh(
        device.type,
        (int(os.environ["WORLD_SIZE"]) // args.expert_ranks, args.expert_ranks),
        mesh_dim_names=("dp", "ep"),
    )
    model = new_model(mesh.get_group("ep")).to(device)
    optimizer = AdamW(parameter_groups(model, same_experts=mesh.get_group("dp")), lr=3e-3, model=model)

    torch.manual_seed(dist.get_rank())
    losses = []
    for _ in range(args.steps):
        x = torch.randn(64, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(x), x[:, :1].sin() * x[:, 1:2].sign())
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # over all experts, and so the same on all ranks
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}; the last gradient norm was {norm:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
