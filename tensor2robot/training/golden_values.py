"""Records a run's numbers step by step, to compare with a later version of the code."""

import collections
import contextlib
import contextvars
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.errors import ConfigError
from tensor2robot.training.hooks import Hook, HookBuilder
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run

FORMAT_VERSION = 1
_collected: contextvars.ContextVar[dict[str, tf.Tensor]] = contextvars.ContextVar("golden tensors")


def add_golden_tensor(tensor: tf.Tensor, name: str) -> None:
    """In a model's methods, has `GoldenValuesHookBuilder` record `tensor` under `name`."""
    _collected.get({})[name] = tensor


@contextlib.contextmanager
def golden_tensors() -> Iterator[dict[str, tf.Tensor]]:
    """Yields a dict that holds, afterwards, what was given to `add_golden_tensor` inside."""
    tensors: dict[str, tf.Tensor] = {}
    token = _collected.set(tensors)
    try:
        yield tensors
    finally:
        _collected.reset(token)
    graph = tf.compat.v1.get_default_graph()
    for name, tensor in tensors.items():
        if getattr(tensor, "graph", graph) is not graph:
            raise ConfigError(
                f"add_golden_tensor({name!r}) was called inside a loop, such as a meta model's "
                "over tasks. Return it among model_train_fn's train outputs instead."
            )


class _GoldenValues(Hook):
    every_steps = 1
    wants_summaries = True

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "golden_values.npz")
        self._values: dict[str, list[Any]] = collections.defaultdict(list)

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        self._values["step"].append(step)
        self._values["loss"].append(loss)

    def after_summaries(self, run: Run, step: int, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            if name not in ("step", "loss"):
                self._values[name].append(value)

    def end(self, run: Run) -> None:
        if not self._values or not run.is_chief:
            return
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name, values in self._values.items():
            if len({np.shape(value) for value in values}) == 1:
                arrays[name] = np.stack(values)
            else:
                steps = self._values["step"]
                arrays |= {f"{name}/{s}": value for s, value in zip(steps, values, strict=False)}
        data = io.BytesIO()
        np.savez(data, **arrays)
        with writing(self._path):
            fs.write_bytes(self._path, data.getvalue())


@gin.configurable
class GoldenValuesHookBuilder(HookBuilder):
    """Saves `golden_values.npz` when training ends.

    It has a row for each step of this call: `step`, `loss`, each of the model's summaries, and each
    tensor given to `add_golden_tensor`. It slows training, so it is for short regression tests.

    Args:
      log_directory: Where to save it. None: the `model_dir`.
    """

    def __init__(self, log_directory: str | None = None) -> None:
        self._folder = log_directory

    def create_hooks(self, t2r_model: Any, run: Run) -> list[Hook]:
        return [_GoldenValues(self._folder or run.model_dir)]
