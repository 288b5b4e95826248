"""MAML in PyTorch: vectorised with `torch.func`, and a loop over tasks as learn2learn runs it."""

import functools
from typing import Any

import torch
from torch.nn import functional

from benchmarks.meta.workloads import EPSILON, INNER_RATE, OUTER_RATE, Workload, serve, time_calls

# Images and kernels are flipped once, outside the timing. PyTorch's own `padding=1` then equals
# TensorFlow's "same", which pads the far side.


def _to_torch(array: Any, axes: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(array).permute(axes).flip(-1, -2).contiguous()


def _normalize(work: Workload, x: torch.Tensor, gamma: Any, beta: Any, fused: bool) -> torch.Tensor:
    """Batch norm takes its statistics from the first `work.samples` rows."""
    if fused and work.norm == "layer":
        last = functional.layer_norm(x.permute(0, 2, 3, 1), gamma.shape, gamma, beta, EPSILON)
        return last.permute(0, 3, 1, 2)
    if fused and len(x) == work.samples:
        return functional.batch_norm(x, None, None, gamma, beta, training=True, eps=EPSILON)
    source, axes = (x[: work.samples], (0, 2, 3)) if work.norm == "batch" else (x, (1,))
    mean = source.mean(axes, keepdim=True)
    variance = (source - mean).square().mean(axes, keepdim=True)
    return (x - mean) * (torch.rsqrt(variance + EPSILON) * gamma[:, None, None]) + beta[
        :, None, None
    ]


def _predict(work: Workload, w: Any, x: torch.Tensor, fused: bool) -> torch.Tensor:
    for i in range(work.layers):
        if work.is_convolutional:
            x = functional.conv2d(x, w[f"kernel{i}"], w[f"bias{i}"], stride=2, padding=1)
        else:
            x = torch.addmm(w[f"bias{i}"], x, w[f"kernel{i}"])
        if work.norm:
            x = _normalize(work, x, w[f"gamma{i}"], w[f"beta{i}"], fused)
        x = torch.relu(x)
    if work.is_convolutional:
        x = x.flip(-1, -2).permute(0, 2, 3, 1).flatten(1)
    return torch.addmm(w[f"bias{work.layers}"], x, w[f"kernel{work.layers}"])


def _task_loss(work: Workload, vectorize: bool, fused: bool, w: Any, *task: Any) -> torch.Tensor:
    x, y, query, target = task
    loss = functional.cross_entropy if work.classifies else functional.mse_loss

    def condition_loss(w: Any) -> torch.Tensor:
        return loss(_predict(work, w, x, fused), y)

    for _ in range(work.inner_steps):
        if vectorize:
            gradients = torch.func.grad(condition_loss)(w).values()
        else:
            gradients = torch.autograd.grad(condition_loss(w), list(w.values()), create_graph=True)
        w = {k: torch.sub(w[k], g, alpha=INNER_RATE) for k, g in zip(w, gradients, strict=True)}
    if work.norm == "batch":
        return loss(_predict(work, w, torch.cat([x, query]), fused)[len(x) :], target)
    return loss(_predict(work, w, query, fused), target)


def _measure(vectorize: bool, fused: bool, work: Workload, seconds: float) -> Any:
    batch = [
        _to_torch(a, (0, 1, 4, 2, 3)) if a.ndim == 5 else torch.tensor(a) for a in work.batch()
    ]
    task_loss = functools.partial(_task_loss, work, vectorize, fused)

    def fresh() -> dict[str, torch.Tensor]:
        arrays = work.weights().items()
        w = {k: _to_torch(a, (3, 2, 0, 1)) if a.ndim == 4 else torch.tensor(a) for k, a in arrays}
        return {name: value.requires_grad_() for name, value in w.items()}

    def backward(w: Any) -> None:
        if vectorize:
            torch.func.vmap(task_loss, (None, 0, 0, 0, 0))(w, *batch).mean().backward()
        else:
            for task in zip(*batch, strict=True):
                (task_loss(w, *task) / work.tasks).backward()

    def call() -> None:
        adam.zero_grad()
        backward(trained)
        adam.step()

    def gradient() -> dict[str, torch.Tensor]:
        backward(w := fresh())
        found = {name: value.grad for name, value in w.items()}
        return {
            k: g.flip(-1, -2).permute(2, 3, 1, 0) if g.ndim == 4 else g for k, g in found.items()
        }

    trained = fresh()
    adam = torch.optim.Adam(trained.values(), OUTER_RATE, fused=True)
    return time_calls(call, 1, seconds), gradient


if __name__ == "__main__":
    serve(
        {
            "torch_func": functools.partial(_measure, True, False),
            "torch_loop": functools.partial(_measure, False, False),
            "torch_loop_fused_norm": functools.partial(_measure, False, True),
        }
    )
