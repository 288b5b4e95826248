"""Reading an instruction's skill and colour, by a linear fit on training's instructions."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from tensor2robot.research.bcz.environment import SKILLS, Task
from tensor2robot.research.simulation.things import COLORS

Encoder = Callable[[str], np.ndarray]

_NAMES = (*SKILLS, *COLORS)
_TEMPERATURE = 0.05


def _words(*sentences: str) -> list[str]:
    return sorted({word for sentence in sentences for word in re.findall(r"\w+", sentence)})


def bag_of_words(sentences: Sequence[str]) -> Encoder:
    """An encoder that tells which of the words of `sentences` a sentence has."""
    known = _words(*sentences)
    return lambda sentence: np.isin(known, _words(sentence)).astype(np.float32)


def word_likeness(encode: Encoder, sentences: Sequence[str]) -> Encoder:
    """An encoder that tells, for each word of `sentences`, how near a sentence's nearest one is.

    A sentence's own embedding averages its words, so an unknown verb blurs a known colour.
    """
    known = np.array([encode(word) for word in _words(*sentences)])
    mean = known.mean(0)

    def directions(rows: np.ndarray) -> np.ndarray:
        return (rows - mean) / np.linalg.norm(rows - mean, axis=1, keepdims=True)

    columns = directions(known).T
    return lambda text: (directions(np.array([*map(encode, _words(text))])) @ columns).max(0)


class Reader:
    """Fits ridge regression from the encodings of instructions to their skills and colours."""

    def __init__(self, encode: Encoder, lessons: Sequence[tuple[str, Task]], ridge: float) -> None:
        rows = np.array([encode(sentence) for sentence, _ in lessons], float)
        wanted = np.array([[name in task for name in _NAMES] for _, task in lessons])
        self._encode, self._mean = encode, rows.mean(0)
        rows -= self._mean
        gram = rows.T @ rows + ridge * np.eye(rows.shape[1])
        self._weights = np.linalg.solve(gram, rows.T @ wanted)

    def __call__(self, sentence: str) -> np.ndarray:
        """Its belief in each skill, and then in each colour."""
        scores = (self._encode(sentence) - self._mean) @ self._weights
        odds = [np.exp((x - x.max()) / _TEMPERATURE) for x in np.split(scores, [len(SKILLS)])]
        return np.concatenate([x / x.sum() for x in odds], dtype=np.float32)

    def read(self, sentence: str, colors: Sequence[str]) -> Task:
        """The likeliest task, among those for the `colors` on the table."""
        belief = dict(zip(_NAMES, self(sentence), strict=True)).__getitem__
        return Task(max(SKILLS, key=belief), max(sorted(colors), key=belief))
