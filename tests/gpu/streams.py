"""Copies and reads that a GPU runs long after the host has moved on. Each check holds up a stream to widen that gap."""

import torch

from fused_dist_adam._platform import copies, cuda
from fused_dist_adam.kernels import gpu

from .training import _delay, _host_may_not_wait

NUMEL = 2**18 + 5  # in fp32, too large for torch's pinned allocator


def uploads_in_a_row(device, backend):
    """None makes the host wait, and none overwrites the buffer of one that has not run yet."""
    _delay(device)
    with _host_may_not_wait(device):
        settings = [cuda.upload((index, 7), torch.int64, device) for index in range(8)]
        addresses = [gpu.upload(torch.tensor([index, 7]), device)[0] for index in range(8)]
    assert torch.stack(settings).tolist() == torch.stack(addresses).tolist() == [[index, 7] for index in range(8)]


def pinned_pages_dropped_during_a_copy(device, backend):
    for value in (1, 2):  # the second mapping usually gets the first one's address, which CUDA must have forgotten
        source, target = (
            copies.pinned_empty(NUMEL, torch.float32, device).fill_(value),
            torch.zeros(NUMEL, device=device),
        )
        assert copies.is_pinned(source, device)
        _delay(device)
        target.copy_(source, non_blocking=True)
        del source
        assert (target == value).all()


def gradient_read_by_a_hook_on_another_stream(device, backend):
    """The read comes after the gradient's writes, and before its memory is handed out again."""
    module, order, gradient = (
        torch.get_device_module(device),
        cuda.StreamOrder(device),
        torch.zeros(NUMEL, device=device),
    )
    side = module.Stream()
    module.synchronize()
    for _ in range(3):
        _delay(device)
    gradient.fill_(1)
    order.follow()
    with module.stream(side):
        order.follow()
        order.protect([gradient, None])
        _delay(device)
        total = gradient.sum()
    del gradient
    later = [torch.zeros(NUMEL, device=device) for _ in range(8)]
    module.synchronize()
    assert total == NUMEL and not any(tensor.any() for tensor in later)


CHECKS = [uploads_in_a_row, pinned_pages_dropped_during_a_copy, gradient_read_by_a_hook_on_another_stream]
