"""PyTorch: vectorised with `torch.func`, that compiled, and a loop as learn2learn runs it."""

import functools
import sys
from typing import Any

import torch
from torch.nn import functional

from benchmarks.meta.workloads import (
    EMBEDDING,
    EPSILON,
    FLOW_BLOCKS,
    FREQUENCIES,
    INNER_RATE,
    KERNELS,
    OUTER_RATE,
    Workload,
    serve,
    time_calls,
)

# A GPU is used only when it is asked for by name, and then before any tensor is made.
_ON_GPU = sys.argv[1:2] == ["torch_cuda_graph"]
if _ON_GPU:
    torch.set_default_device("cuda")
_FREQUENCIES = torch.tensor(FREQUENCIES)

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


def _maml_loss(work: Workload, vectorize: bool, fused: bool, w: Any, *task: Any) -> torch.Tensor:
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


def _kernel_loss(work: Workload, w: Any, *task: Any) -> torch.Tensor:
    x, y, query, target = task
    count, hidden = len(x), torch.cat([x, query])
    z = hidden @ w["skip"]
    for i in range(work.layers):
        hidden = torch.relu(torch.addmm(w[f"bias{i}"], hidden, w[f"kernel{i}"]))
    prior = torch.addmm(w[f"bias{work.layers}"], hidden, w[f"kernel{work.layers}"])
    z = torch.addmm(z, hidden, w["projection"]).reshape(-1, KERNELS, EMBEDDING).transpose(0, 1)
    norms = z.square().sum(-1)
    squares = torch.baddbmm(norms[..., None] + norms[:, None, :count], z, z[:, :count].mT, alpha=-2)
    r = torch.sqrt(torch.relu(squares) + 1e-6)
    kernel, residuals = ((1 + r) * torch.exp(-r)).mean(0), y - prior[:count]
    matrix = kernel[:count] + (w["log_ridge"].exp() + 1e-3) * torch.eye(count)
    solved = torch.linalg.solve_ex(matrix, residuals - residuals.mean(0))[0]
    return functional.mse_loss(prior[count:] + residuals.mean(0) + kernel[count:] @ solved, target)


def _flow_loss(work: Workload, w: Any, x: Any, y: Any, times: Any, noise: Any) -> torch.Tensor:
    phases = times * _FREQUENCIES
    entries = torch.cat([torch.lerp(noise, y, times), phases.sin(), phases.cos()], -1)
    hidden = torch.addmm(_predict(work, w, x, False), entries, w["entry"])
    for i in range(FLOW_BLOCKS):
        gamma, beta = w[f"norm_gamma{i}"], w[f"norm_beta{i}"]
        normal = functional.layer_norm(hidden, gamma.shape, gamma, beta, EPSILON)
        inner = functional.silu(torch.addmm(w[f"first{i}_bias"], normal, w[f"first{i}"]))
        hidden = hidden + torch.addmm(w[f"second{i}_bias"], inner, w[f"second{i}"])
    return functional.mse_loss(torch.addmm(w["velocity_bias"], hidden, w["velocity"]), y - noise)


def _measure(
    vectorize: bool, fused: bool, work: Workload, seconds: float, compiles: bool = False
) -> Any:
    batch = [
        _to_torch(a, (0, 1, 4, 2, 3)) if a.ndim == 5 else torch.tensor(a) for a in work.batch()
    ]
    is_flow = work.method == "flow"
    task_loss = functools.partial(_maml_loss, work, vectorize, fused)
    task_loss = functools.partial(_kernel_loss, work) if work.method == "kernel" else task_loss

    def loss(w: Any, *draws: Any) -> torch.Tensor:
        if is_flow:
            return _flow_loss(work, w, *batch, *draws)
        return torch.func.vmap(task_loss, (None, 0, 0, 0, 0))(w, *batch).mean()

    compiled = torch.compile(torch.func.grad(loss)) if compiles else None

    def fresh() -> dict[str, torch.Tensor]:
        arrays = work.weights().items()
        w = {k: _to_torch(a, (3, 2, 0, 1)) if a.ndim == 4 else torch.tensor(a) for k, a in arrays}
        return {name: value.requires_grad_() for name, value in w.items()}

    def backward(w: Any, *draws: Any) -> None:
        if compiled:
            for name, gradient in compiled({k: v.detach() for k, v in w.items()}, *draws).items():
                w[name].grad = gradient
        elif vectorize:
            loss(w, *draws).backward()
        else:
            for task in zip(*batch, strict=True):
                (task_loss(w, *task) / work.tasks).backward()

    def call() -> None:
        adam.zero_grad()
        draws = (torch.rand(work.samples, 1), torch.randn_like(batch[1])) if is_flow else ()
        backward(trained, *draws)
        adam.step()

    def gradient() -> dict[str, torch.Tensor]:
        backward(w := fresh(), *map(torch.tensor, work.draws() if is_flow else ()))
        found = {name: value.grad for name, value in w.items()}
        return {
            k: g.flip(-1, -2).permute(2, 3, 1, 0) if g.ndim == 4 else g for k, g in found.items()
        }

    trained = fresh()
    adam = torch.optim.Adam(trained.values(), OUTER_RATE, fused=True, capturable=_ON_GPU)
    if _ON_GPU:
        return time_calls(
            _capture(call, work.steps_per_call), work.steps_per_call, seconds
        ), gradient
    return time_calls(call, 1, seconds), gradient


def _capture(call: Any, steps: int) -> Any:
    """Records a step as a CUDA graph, and returns a function that replays it `steps` times."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # Capturing needs warming up on another stream.
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()

    def replay() -> None:
        for _ in range(steps):
            graph.replay()
        torch.cuda.synchronize()

    return replay


if __name__ == "__main__":
    serve(
        {
            "torch_func": functools.partial(_measure, True, False),
            "torch_cuda_graph": functools.partial(_measure, True, False),
            "torch_compile": functools.partial(_measure, True, False, compiles=True),
            "torch_loop_fused_norm": functools.partial(_measure, False, True),
        }
    )
