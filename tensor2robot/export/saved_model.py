"""Signatures to a SavedModel, and back."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot._internal import compat, fs
from tensor2robot.errors import ExportError
from tensor2robot.export.arrays import key_of
from tensor2robot.export.signatures import Signature, Tensors


class _Lease:
    """Keeps a loaded model, and empties its variables as soon as nothing uses it.

    TensorFlow's objects form cycles, so otherwise each retired version would stay in memory until
    Python's next full collection, and forcing one would stall a control loop.
    """

    def __init__(self, loaded: Any) -> None:
        self.loaded = loaded
        variables = [v for function in loaded.signatures.values() for v in function.variables]
        weakref.finalize(self, _empty, variables).atexit = False


def _empty(variables: Sequence[tf.Variable]) -> None:
    with compat.eager_mode():
        for variable in variables:
            tf.raw_ops.AssignVariableOp(
                resource=variable.handle, value=tf.zeros([0], variable.dtype)
            )


class LoadedFunction:
    """A signature of a SavedModel that takes tensors by the names in its `SignatureDef`."""

    def __init__(self, lease: _Lease, name: str) -> None:
        self._lease = lease
        self._concrete = concrete = lease.loaded.signatures[name]
        self._captured = concrete.captured_inputs
        # Loading renames the parameter `a/b` to `a_b`, but this list keeps the true names.
        self.inputs = {
            key_of(keyword): tf.TensorSpec(tensor.shape, tensor.dtype)
            for keyword, tensor in compat.named_inputs(concrete).items()
        }

    def __call__(self, tensors: Tensors) -> Tensors:
        # Matching keywords to parameters would take longer than a small network does.
        outputs = compat.call_flat(
            self._concrete, [tensors[key] for key in self.inputs], self._captured
        )
        return dict(outputs)


def save_signatures(folder: str, signatures: Mapping[str, Signature]) -> None:
    """Writes a SavedModel without assets."""
    functions = {name: signature.concrete for name, signature in signatures.items()}
    check_portable(functions)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        with quiet(), fs.without_wildcards(folder) as plain:
            tf.saved_model.save(_owner_of(functions), plain, functions, options)
    except tf.errors.OpError as error:
        raise ExportError(f"Cannot write a SavedModel: {error.message}") from error


def read_saved_model(folder: str) -> tuple[dict[str, Signature], int | None]:
    """Returns the signatures, and the step if it is a TF1 graph that holds one."""
    try:
        with quiet(), fs.without_wildcards(folder) as plain:
            loaded = tf.saved_model.load(plain, tags=[tf.saved_model.SERVING])
            step = _graph_step(loaded, plain)
        lease = _Lease(loaded)
        functions = {name: LoadedFunction(lease, name) for name in loaded.signatures}
    except Exception as error:  # Damaged files raise nearly any kind.
        reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
        raise ExportError(f"{folder} does not load, and may be damaged: {reason}") from error
    return {name: Signature(f.inputs, f) for name, f in functions.items()}, step


def _owner_of(functions: Mapping[str, Any]) -> tf.Module:
    """A module that tracks the variables and tables that concrete functions use, and no layer."""
    variables = {id(v): v for function in functions.values() for v in function.variables}
    parents = [part for function in functions.values() for part in compat.resources_of(function)]
    owner = tf.Module()
    owner.weights = list(variables.values())
    owner.resources = list({id(parent): parent for parent in parents}.values())
    return owner


@contextlib.contextmanager
def quiet(*others: logging.Logger, below: int = logging.ERROR) -> Iterator[None]:
    """Drops this thread's notes from TensorFlow, such as those on renamed inputs."""
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= below

    loggers = [tf.get_logger(), logging.getLogger("absl"), *others]
    for logger in loggers:
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)


def _graph_step(loaded: Any, folder: str) -> int | None:
    if not hasattr(loaded, "prune"):
        return None
    reader = tf.train.load_checkpoint(os.path.join(folder, "variables", "variables"))
    return int(reader.get_tensor("global_step")) if reader.has_tensor("global_step") else None


def check_portable(functions: Mapping[str, Any]) -> None:
    """Raises if a traced function would not run from a file, on a CPU."""
    for name, function in functions.items():
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        if any(node.op == "VariableV2" for node in nodes):
            raise ExportError(
                f"{name} has TF1's reference variables (VariableV2), which can be served but not "
                "saved again. Restore the checkpoint into the model, and export that."
            )
        # Keras 2 traces both forms of a recurrent layer, and the device picks one.
        has_choice = any("api_implements" in f.attr for f in graph.library.function)
        if not has_choice and any(node.op.startswith("Cudnn") for node in nodes):
            raise ExportError(
                f"{name} uses cuDNN's ops, which a robot with no GPU cannot run. Build the "
                "recurrent layer with use_cudnn=False, or export with CUDA_VISIBLE_DEVICES=-1."
            )
        if any("PyFunc" in node.op for node in nodes):
            raise ExportError(
                f"{name} calls Python through tf.py_function or tf.numpy_function, which an export "
                'cannot carry. Use TensorFlow ops there, or skip the call in mode "infer".'
            )
