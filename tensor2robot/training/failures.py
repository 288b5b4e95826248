"""Short messages for what goes wrong inside TensorFlow during a run."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot.data.diagnosis import READ_ERRORS
from tensor2robot.errors import ConfigError, DataError, T2RError


def message_of(error: Any) -> str:
    """The text of one of `READ_ERRORS`."""
    is_garbled = isinstance(error, UnicodeDecodeError)  # It quotes a record's raw bytes.
    return str(error.object.decode(errors="replace") if is_garbled else error.message)


def brief(error: Any) -> str:
    """A TensorFlow error's cause, without the stack of the node that raised it."""
    text = message_of(error).split("\n\t [[")[0].split(" [Op:")[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(" ")]
    return lines[-1].split("}} ")[-1][:400] if lines else type(error).__name__


def input_error(generator: Any, error: Any) -> T2RError:
    """Says why fetching a batch from a generator failed."""
    known: T2RError | None = generator.explain_failure(error)
    return known or DataError(f"{type(generator).__name__} failed: {brief(error)}")


@contextlib.contextmanager
def explained(generator: Any) -> Iterator[None]:
    """Turns TensorFlow's errors inside into the generator's account of them."""
    try:
        yield
    except READ_ERRORS as error:
        raise input_error(generator, error) from error


def batches_of(dataset: tf.data.Dataset, generator: Any) -> Iterator[Any]:
    """Iterates over a generator's data set, and explains a batch that fails."""
    with explained(generator):
        yield from dataset


def give_up_xla(error: Any, was_asked_for: bool | None) -> None:
    """Says why a step runs without XLA after all, or raises if the user asked for XLA."""
    reason = next((s for s in error.message.splitlines() if "XLA" in s), brief(error))[:300]
    if was_asked_for:
        raise ConfigError(
            f"XLA cannot compile this model's step: {reason}\n"
            "Set train_eval_model.jit_compile = False."
        ) from error
    logging.getLogger("tensor2robot").warning(
        "XLA cannot compile the step, so it runs without: %s", reason
    )
