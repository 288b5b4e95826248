"""What an importer yields, and the notes that it leaves for the user."""

import contextvars
import dataclasses
import fnmatch
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tensor2robot.data.storage import flatten_values, some
from tensor2robot.errors import DataError
from tensor2robot.specs.description import Description

Stream = Iterable[Any]
TASK_TEXT = "task_text"


@dataclasses.dataclass(frozen=True)
class Episode:
    """One demonstration, as streams that each have one value for every step.

    A stream is an array whose first axis is time, or any iterable. A value is an array, a number,
    text, a Pillow image, JPEG or PNG bytes, or a function that returns one of these, which is then
    called on another thread. A stream is read at most once, and before the importer is asked for
    the next episode, so a generator keeps a long video out of memory. A stream that raises
    `DataError` is left out of its episode, and reported.

    Args:
      steps: The streams by key. The keys of nested dicts are joined with "/".
      task: The name or instruction that the demonstrations of one task share.
      name: Which episode this is, in messages. By default, its number.
      fps: Steps a second, if that is known.
      splits: The splits that it belongs to, such as "train".
      columns: For streams of vectors, the name of each number. Episodes may order them differently.
      context: Values that hold for the whole episode. With no steps, they make one plain record.
      rates: For streams that were resampled to `fps`, how many values a second were recorded.
      specs: For keys that are to be stored just so, the spec of one value.
      parts: For streams of vectors, what their columns mean: `Part`s, or dicts of their fields.
      is_depth: For streams of pictures, whether they hold measurements, such as depth or class
        numbers, where the source says. Those are never blurred or made JPEG.
    """

    steps: Mapping[str, Any]
    task: str = ""
    name: str = ""
    fps: float | None = None
    splits: Sequence[str] = ()
    columns: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    context: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    specs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parts: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    is_depth: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "Episode":
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def describe(self) -> Description:
        """Returns its rate, its columns' names and its parts."""
        return Description(self.fps or None, self.columns, self.parts)


Importer = Callable[..., Iterable[Episode]]


def check_episodes(episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Yields what an importer does, each with a name and flat keys."""
    if not isinstance(episodes, Iterable):
        raise DataError(f"Expected the importer to yield episodes, found it returns {episodes!r}")
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise DataError(
                "Expected the importer to yield tensor2robot.data.importers.Episode, found "
                f"{type(episode).__name__}. Write: yield Episode(steps, task=...)"
            )
        name, steps = str(episode.name or number), flatten_values(episode.steps)
        if not isinstance(episode.task, str):
            raise DataError(f"Episode {name}: expected its task as text, found {episode.task!r}")
        for key, stream in steps.items():
            is_single = isinstance(stream, str | bytes) or getattr(stream, "ndim", 1) == 0
            if is_single or not isinstance(stream, Iterable):
                raise DataError(
                    f"Episode {name}, {key}: expected a value for each step, found one "
                    f"{type(stream).__name__}. Give it to Episode as `task`, or in `context`."
                )
        if "task" in steps:  # Records keep that key for the episode's own task.
            steps[TASK_TEXT] = steps.pop("task")
        yield episode.replace(steps=steps, name=name, context=flatten_values(episode.context))


def value_of(step: Any) -> Any:
    """One value of a stream, as text, bytes or something that NumPy takes."""
    value = step() if callable(step) else step
    if isinstance(value, Image.Image):
        is_plain = value.mode.startswith(("I", "F")) or value.mode == "L"
        value = np.asarray(value if is_plain else value.convert("RGB"))
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def copy_step(step: Any) -> Any:
    """Copies an array, since a generator may fill one buffer again and again."""
    return step.copy() if isinstance(step, np.ndarray) else step


def peek(stream: Stream) -> tuple[list[Any], Stream]:
    """Returns a list of a stream's first value, if it has one, and the stream to read instead."""
    steps = iter(stream)
    head = [value_of(step) for step in itertools.islice(steps, 1)]
    return head, itertools.chain(head, steps) if steps is stream else stream


def fail_when_read(error: DataError) -> Iterator[Any]:
    """A stream that cannot be read. The writer decides what that means for its episode."""
    raise error
    yield


def is_action(key: str) -> bool:
    """Whether a key is the usual name of what a policy learns to give, or of a part of that."""
    return bool(re.fullmatch(r"actions?(_dict)?([/.].*)?", key))


def matches(key: str, pattern: str) -> bool:
    """Whether a pattern is the key, a group above it, or a glob of it. A first "/" is ignored."""
    key, pattern = key.strip("/"), pattern.strip("/")
    return f"{key}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(key, pattern)


def as_text(value: Any) -> str:
    """A name or an instruction, however a file holds it."""
    if isinstance(value, np.ndarray) and value.size:
        value = value.flat[0]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


_log = logging.getLogger(__name__)
_OPEN: contextvars.ContextVar["Notes | None"] = contextvars.ContextVar("notes", default=None)


def note(text: str, episode: str | int | None = None) -> None:
    """Tells the user, when the import ends, what was left out and why.

    Args:
      text: Such as "no wrist camera (the video is missing)". Equal texts are printed once.
      episode: The name or number of the episode that it is about, if it is about one.
    """
    episodes = [] if episode is None else [str(episode)]
    if (notes := _OPEN.get()) is None:
        _log.warning(_format_note(text, episodes))
    else:
        notes.add(text, *episodes)


class Notes:
    """Takes every `note` made inside its `with` block."""

    def __init__(self) -> None:
        self.episodes: dict[str, dict[str, None]] = {}  # By text. The inner dicts are ordered sets.

    def add(self, text: str, *episodes: str) -> None:
        self.episodes.setdefault(text, {}).update(dict.fromkeys(episodes))

    def lines(self) -> list[str]:
        return [_format_note(text, names) for text, names in self.episodes.items()]

    def __enter__(self) -> "Notes":
        self._token = _OPEN.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _OPEN.reset(self._token)


def _format_note(text: str, episodes: Collection[str]) -> str:
    """Returns the likes of "no data: episodes 0, 3-99"."""
    if not episodes:
        return text
    noun = "episodes" if len(episodes) > 1 else "episode"
    if not all(name.isdecimal() for name in episodes):
        return f"{text}: {noun} {some(episodes, str)}"
    runs: list[list[int]] = []
    for number in sorted(map(int, episodes)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"{text}: {noun} {', '.join(words)}"
