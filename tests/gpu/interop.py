"""Parts of torch that care where a weight is stored, which a sharded optimizer changes: CUDA IPC and cuDNN's RNNs."""

import torch
from torch import nn

from fused_dist_adam import DistributedFusedAdam

from .training import SETTINGS, Run

_ANSWER_SECONDS = 60


def _report_values(pipe):
    """Receive a tensor, and send back its present values whenever asked."""
    weight = pipe.recv()
    while pipe.recv():
        pipe.send(weight.tolist())


def weight_sent_to_another_process(device, backend):
    """As to an inference engine. The receiver maps the same memory, so it sees later steps too."""
    on_gpu = device.type == "cuda"
    run = Run(device, backend)
    run.train(range(1))
    weight = run.model[2].weight.detach()  # in the middle of the buckets
    sent = weight if on_gpu else weight.clone()  # torch shares a CPU tensor by moving it, so rehearse on a copy
    context = torch.multiprocessing.get_context("spawn" if on_gpu else "fork")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=_report_values, args=(theirs,))
    receiver.start()
    theirs.close()
    try:
        ours.send(sent)
        for index in (1, 2):
            torch.get_device_module(device).synchronize()
            ours.send(True)
            assert ours.poll(_ANSWER_SECONDS), "the receiver did not answer"
            assert ours.recv() == run.model[2].weight.tolist(), "the receiver sees other values"
            run.train([index])
            if not on_gpu:
                sent.copy_(weight)
        ours.send(False)
        receiver.join(_ANSWER_SECONDS)
    finally:
        receiver.kill()


def _lstm_against_adamw(device, backend, flatten, **options):
    def new_lstm():
        torch.manual_seed(0)
        return nn.LSTM(32, 48, num_layers=2).to(device)

    ours, theirs = new_lstm(), new_lstm()
    optimizers = {
        ours: DistributedFusedAdam(ours.parameters(), backend=backend, **SETTINGS, **options),
        theirs: torch.optim.AdamW(theirs.parameters(), **SETTINGS),
    }
    optimizers[ours].attach(ours)
    # TF32 would round two nearly equal weights apart.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(4):
            batch = torch.randn(5, 8, 32, device=device)
            assert device.type != "cuda" or torch.backends.cudnn.is_acceptable(batch), "this torch has no cuDNN"
            for lstm, optimizer in optimizers.items():
                if flatten:
                    lstm.flatten_parameters()
                (lstm(batch)[0] - 0.5).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=SETTINGS["lr"] / 100)


def lstm(device, backend):
    _lstm_against_adamw(device, backend, flatten=False)


def lstm_that_flattens_in_every_forward(device, backend):
    """Many models do. It moves the weights into one block of cuDNN's layout."""
    _lstm_against_adamw(device, backend, flatten=True)


def lstm_that_flattens_while_gathers_overlap(device, backend):
    _lstm_against_adamw(device, backend, flatten=True, overlap_param_sync=True)


CHECKS = [
    lstm,
    lstm_that_flattens_in_every_forward,
    lstm_that_flattens_while_gathers_overlap,
    weight_sent_to_another_process,
]
