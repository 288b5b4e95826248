"""What an import left out or found odd, gathered so that each thing is said once."""

import contextvars
import logging
from collections.abc import Collection

from tensor2robot.data.storage import some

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
