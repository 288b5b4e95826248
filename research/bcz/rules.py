"""The controls: a linear fit reads the skill and the colour, and the expert does the rest."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from tensor2robot.research.bcz.environment import SKILLS, Task
from tensor2robot.research.simulation.things import COLORS

Encoder = Callable[[str], np.ndarray]

_RIDGE = 10.0  # Chosen on validation wordings.


def bag_of_words(sentences: Sequence[str]) -> Encoder:
    """An encoder that tells which of the words of `sentences` a sentence has."""
    known = sorted({word for sentence in sentences for word in re.findall(r"\w+", sentence)})
    return lambda sentence: np.isin(known, re.findall(r"\w+", sentence)).astype(np.float32)


class Reader:
    """Fits ridge regression from the encodings of training's instructions to their tasks."""

    def __init__(self, encode: Encoder, lessons: Sequence[tuple[str, Task]]) -> None:
        rows = np.array([encode(sentence) for sentence, _ in lessons], float)
        wanted = np.array([[name in task for name in (*SKILLS, *COLORS)] for _, task in lessons])
        self._encode, self._mean = encode, rows.mean(0)
        rows -= self._mean
        gram = rows.T @ rows + _RIDGE * np.eye(rows.shape[1])
        self._weights = np.linalg.solve(gram, rows.T @ wanted)

    def read(self, sentence: str, colors: Sequence[str]) -> Task:
        """The likeliest task, among those for the `colors` on the table."""
        found = (self._encode(sentence) - self._mean) @ self._weights
        score = dict(zip((*SKILLS, *COLORS), found, strict=True)).__getitem__
        return Task(max(SKILLS, key=score), max(sorted(colors), key=score))
