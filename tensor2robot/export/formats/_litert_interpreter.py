"""Runs a LiteRT model's signatures. Needs no TensorFlow."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensor2robot.errors import ExportError, SpecError, import_extra
from tensor2robot.export.arrays import Arrays, batch_size, key_of, rows_of
from tensor2robot.export.manifest import ADAPT

_stderr_lock = threading.RLock()
_has_greeted = threading.Event()


@contextlib.contextmanager
def native_stderr_hidden() -> Iterator[None]:
    """Hides what LiteRT's C++ prints, which no setting turns off. Its failures still raise."""
    with _stderr_lock, open(os.devnull, "wb") as nowhere:
        if sys.__stderr__ is None:
            yield
            return
        sys.stderr.flush()
        saved = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@functools.cache
def _interpreter_class() -> Any:
    if not importlib.util.find_spec("ai_edge_litert") and importlib.util.find_spec("tensorflow"):
        import tensorflow as tf

        if hasattr(tf.lite, "Interpreter"):
            warnings.filterwarnings("ignore", "(?s).*tf.lite.Interpreter is deprecated")
            return tf.lite.Interpreter
    return import_extra("ai_edge_litert.interpreter", "lite", "A LiteRT file").Interpreter


class LiteRTModel:
    """Runs `signature`, which takes a batch of one, on batches of any size and from any thread."""

    def __init__(self, model: bytes, signature: str) -> None:
        self._model = model
        self._lock = threading.Lock()
        # The first interpreter of a process announces its delegate.
        with contextlib.nullcontext() if _has_greeted.is_set() else native_stderr_hidden():
            self._runner = _create_runner(model, signature)
        _has_greeted.set()

    def run(self, batch: Arrays, state: Arrays) -> Arrays:
        """Returns the outputs for `batch`. `state` has no batch axis."""
        try:
            with self._lock:
                if batch_size(batch) == 1:
                    return self._runner(batch | state)
                rows = [self._runner(row | state) for row in rows_of(batch)]
        except (RuntimeError, ValueError) as error:
            raise SpecError(f"The LiteRT model rejected its inputs: {error}") from error
        return {
            key: np.concatenate([row[key] for row in rows]) if v.shape[:1] == (1,) else v
            for key, v in rows[0].items()
        }

    def adapt(self, samples: Arrays) -> Arrays:
        """Runs `adapt` in an interpreter of its own, which holds up no caller of `run`."""
        try:
            return _create_runner(self._model, ADAPT)(samples)
        except (RuntimeError, ValueError) as error:
            raise SpecError(f"The LiteRT model could not adapt: {error}") from error


def _create_runner(model: bytes, signature: str) -> Callable[[Arrays], Arrays]:
    """One signature, in an interpreter of its own."""
    interpreter_class = _interpreter_class()
    try:
        interpreter = interpreter_class(model_content=model)
        interpreter.allocate_tensors()
        runner = interpreter.get_signature_runner(signature)
    except (RuntimeError, ValueError) as error:
        raise ExportError(f"This version of LiteRT cannot run the model: {error}") from error
    inputs = runner.get_input_details()
    main = {tensor["name"] for tensor in interpreter.get_input_details()}
    if main == {tensor["name"] for tensor in inputs.values()}:
        return _MainRunner(interpreter, inputs, runner.get_output_details())
    return lambda arrays: runner(**{name: arrays[key_of(name)] for name in inputs})


class _MainRunner:
    """Runs a file's first signature. LiteRT's own runner would resize and allocate in each call."""

    def __init__(self, interpreter: Any, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
        self._interpreter = interpreter
        self._inputs = [(key_of(name), tensor["index"]) for name, tensor in inputs.items()]
        self._outputs = [(name, tensor["index"]) for name, tensor in outputs.items()]
        self._shapes: list[tuple[int, ...]] | None = None

    def __call__(self, arrays: Arrays) -> Arrays:
        interpreter, shapes = self._interpreter, [arrays[key].shape for key, _ in self._inputs]
        if shapes != self._shapes:
            self._shapes = None  # Until they have all been taken.
            for (_, index), shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for key, index in self._inputs:
            interpreter.set_tensor(index, arrays[key])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in self._outputs}
