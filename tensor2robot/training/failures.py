"""Short messages for what goes wrong inside TensorFlow during a run."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.data.diagnosis import READ_ERRORS
from tensor2robot.errors import ConfigError, DataError, NonFiniteError, T2RError

DIVERGENCE_ADVICE = (
    "lower the learning rate, clip gradients with the optimizer's global_clipnorm, or look for a "
    "log or a division in the loss."
)


class NonFiniteInputError(NonFiniteError, DataError):
    """A batch is at fault, so the weights are worth saving."""


def refused_step(what: str, step: int, keys: Sequence[str], kept: Any) -> NonFiniteError:
    """Says why a step was not taken. `keys` are its batch's that are not finite."""
    start = f"{what} at step {step}, so that step was not taken."
    if keys:
        return NonFiniteInputError(
            f"{start} Its batch has NaN or infinity in {', '.join(keys)}: mend the data or the "
            "preprocessor."
        )
    last = f" The last checkpoint is {kept.path}." if kept else ""
    return NonFiniteError(f"{start} Its batch is finite: {DIVERGENCE_ADVICE}{last}")


def out_of_batches(generator: Any, step: int, last_step: int) -> DataError:
    """The error for training data that ends."""
    return DataError(
        f"{type(generator).__name__} ran out of batches after step {step} of {last_step}. Its "
        "training data set must repeat for ever."
    )


def check_trainable(model: Any) -> None:
    """Raises if training would change nothing."""
    if not model.named_trainable_variables:
        raise ConfigError(
            f"{type(model).__name__} has no trainable variable, so nothing would be learned"
        )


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


def choose_xla(asked: bool | None, model: Any, features: Any) -> bool:
    """Whether to compile the step with XLA: as asked, or else as the model prefers."""
    choice, reason = (
        model.prefers_xla(features) if asked is None else (asked, "jit_compile says so")
    )
    logging.getLogger("tensor2robot").info(
        "Compiling the step %s XLA: %s", "with" if choice else "without", reason
    )
    return bool(choice)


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
