"""Why a run's batch fails or comes late."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot.data.pipelines import READ_ERRORS
from tensor2robot.errors import DataError, T2RError

_log = logging.getLogger(__name__)
_WINDOW_SECS = 20
_WORTH_SAYING = 0.5


def explain_end_of_data(generator: Any, step: int, last_step: int) -> DataError:
    """The error for training data that ends."""
    return DataError(
        f"{type(generator).__name__} ran out of batches after step {step} of {last_step}. Its "
        "training data set must repeat for ever."
    )


def message_of(error: Any) -> str:
    """The text of one of `READ_ERRORS`."""
    is_garbled = isinstance(error, UnicodeDecodeError)  # It quotes a record's raw bytes.
    return str(error.object.decode(errors="replace") if is_garbled else error.message)


def summarize_error(error: Any) -> str:
    """A TensorFlow error's cause, without the stack of the node that raised it."""
    text = message_of(error).split("\n\t [[")[0].split(" [Op:")[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(" ")]
    return lines[-1].split("}} ")[-1][:400] if lines else type(error).__name__


def explain_input_error(generator: Any, error: Any) -> T2RError:
    """Says why fetching a batch from a generator failed."""
    known: T2RError | None = generator.explain_failure(error)
    return known or DataError(f"{type(generator).__name__} failed: {summarize_error(error)}")


@contextlib.contextmanager
def explain_input_errors(generator: Any) -> Iterator[None]:
    """Turns TensorFlow's errors inside into the generator's account of them."""
    try:
        yield
    except READ_ERRORS as error:
        raise explain_input_error(generator, error) from error


def read_batches(dataset: tf.data.Dataset, generator: Any) -> Iterator[Any]:
    """Iterates over a generator's data set, and explains a batch that fails."""
    with explain_input_errors(generator):
        yield from dataset


class InputWatch:
    """Says once, if it is so, that steps spend most of their time waiting for batches."""

    def __init__(self, source: str) -> None:
        self._source, self._has_said = source, False
        self._waited = self._total = 0.0

    def add(self, waited: float, total: float) -> None:
        """Counts a call that took `total` seconds, of which it `waited` some for its batches."""
        self._waited, self._total = self._waited + waited, self._total + total
        if self._total < _WINDOW_SECS:
            return
        if (share := self._waited / self._total) > _WORTH_SAYING and not self._has_said:
            self._has_said = True
            _log.warning(
                f"Training spent {share:.0%} of the last {self._total:.0f} s waiting for data from "
                f"{self._source}. Reading, decoding or preprocessing is the bottleneck; "
                "train_eval_model.profile_steps shows which."
            )
        self._waited = self._total = 0.0
