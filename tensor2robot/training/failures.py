"""Short messages for what goes wrong inside TensorFlow during a run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot.errors import DataError, T2RError


def brief(error: tf.errors.OpError) -> str:
    """A TensorFlow error's cause, without the stack of the node that raised it."""
    text = error.message.split("\n\t [[")[0].split(" [Op:")[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(" ")]
    return str(lines[-1].split("}} ")[-1]) if lines else type(error).__name__


def input_error(generator: Any, error: tf.errors.OpError) -> T2RError:
    """Says why fetching a batch from a generator failed."""
    known: T2RError | None = generator.explain_failure(error)
    return known or DataError(f"{type(generator).__name__} failed: {brief(error)}")


@contextlib.contextmanager
def explained(generator: Any) -> Iterator[None]:
    """Turns TensorFlow's errors inside into the generator's account of them."""
    try:
        yield
    except tf.errors.OpError as error:
        raise input_error(generator, error) from error


def batches_of(dataset: tf.data.Dataset, generator: Any) -> Iterator[Any]:
    """Iterates over a generator's data set, and explains a batch that fails."""
    with explained(generator):
        yield from dataset
