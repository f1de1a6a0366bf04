"""Adam and the norm in float64, from the textbook definitions. Nothing here uses the package."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Settings:
    lr: float = 1e-2
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = True
    grad_scale: float = 1.0
    step: int = 1
    active: bool = True


def adam(settings, grad, weight, exp_avg, exp_avg_sq, max_exp_avg_sq=None):
    """Return the new weight and moments by name, each with the size of the terms that were added up to form it.

    Rounding errors are relative to those terms, and not to a result in which they cancelled.
    """
    s = settings
    w, m, v = weight.double(), exp_avg.double(), exp_avg_sq.double()
    g = grad.double() * s.grad_scale
    g_size = g.abs()
    if s.decoupled:
        w = w * (1 - s.lr * s.weight_decay)
    else:
        g, g_size = g + s.weight_decay * w, g_size + s.weight_decay * w.abs()
    m, m_size = s.beta1 * m + (1 - s.beta1) * g, m.abs() + g_size
    v, v_size = s.beta2 * v + (1 - s.beta2) * g * g, s.beta2 * v + (1 - s.beta2) * g_size * g_size
    results = {"exp_avg": (m, m_size), "exp_avg_sq": (v, v_size)}
    if max_exp_avg_sq is not None:
        v, v_size = torch.maximum(max_exp_avg_sq.double(), v), torch.maximum(max_exp_avg_sq.double(), v_size)
        results["max_exp_avg_sq"] = (v, v_size)
    rate = s.lr / (1 - s.beta1**s.step) / ((v / (1 - s.beta2**s.step)).sqrt() + s.eps)
    results["weight"] = (w - rate * m, w.abs() + rate * m_size * (v_size / v).nan_to_num(1.0))
    return results


def norm(values):
    """Return the sum of squares and the largest magnitude."""
    numbers = values.double().tolist()
    return math.fsum(x * x for x in numbers), max(map(abs, numbers), default=0.0)
