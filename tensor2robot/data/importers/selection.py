"""Choosing and renaming an importer's streams and episodes."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensor2robot.data.importers.actions import with_actions
from tensor2robot.data.importers.episode import Episode, as_text, peek
from tensor2robot.data.importers.notes import some
from tensor2robot.errors import ConfigError, did_you_mean


def matches(key: str, pattern: str) -> bool:
    """Whether a pattern is the key, a group above it, or a glob of it. A first "/" is ignored."""
    key, pattern = key.strip("/"), pattern.strip("/")
    return f"{key}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(key, pattern)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The arguments of `import_episodes` that have these names."""

    keys: Sequence[str]
    exclude: Sequence[str]
    rename: Mapping[str, str]
    task: str | None
    task_key: str | None
    split: str | None
    actions: Mapping[str, Any] | None

    def apply(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Yields the chosen episodes. A name that matched nothing is an error at the end."""
        keys: dict[str, None] = {}
        splits: set[str] = set()
        for episode in episodes:
            splits.update(episode.splits)
            keys |= dict.fromkeys([*episode.steps, *episode.context])
            if self.split is None or self.split in episode.splits:
                yield self._one(episode)
        if self.split is not None and self.split not in splits:
            raise ConfigError(f"split: expected one of {sorted(splits)}, found {self.split!r}")
        keys |= {"action": None} if self.actions else {}
        for pattern in [*self.keys, *self.exclude, *self.rename] if keys else []:
            if not any(matches(key, pattern) for key in keys):
                raise ConfigError(
                    f"No stream matches {pattern!r}; there are {some(keys)}."
                    + did_you_mean(pattern, keys)
                )

    def _one(self, episode: Episode) -> Episode:
        if self.task_key:
            episode = with_task(episode, self.task_key.strip("/"))
        if self.actions:
            episode = with_actions(episode, **self.actions)
        old = [key for key in [*episode.steps, *episode.context] if self._is_kept(key)]
        names = {key: self._new_name(key) for key in old}
        new = list(names.values())
        if twice := [name for name in new if name == "task" or new.count(name) > 1]:
            raise ConfigError(f"rename: expected a name that is not taken, found {twice[0]!r}")
        fields = {
            field: {names[k]: value for k, value in getattr(episode, field).items() if k in names}
            for field in ("steps", "context", "columns", "rates", "specs")
        }
        return episode.replace(**fields, task=episode.task if self.task is None else self.task)

    def _is_kept(self, key: str) -> bool:
        is_made = bool(self.actions) and key == "action"
        is_chosen = any(matches(key, pattern) for pattern in [*self.keys, *self.rename])
        is_excluded = any(matches(key, pattern) for pattern in self.exclude)
        return (is_made or is_chosen or not self.keys) and not is_excluded

    def _new_name(self, key: str) -> str:
        for old in sorted(self.rename, key=len, reverse=True):
            if f"{key.strip('/')}/".startswith(f"{old.strip('/')}/"):
                return (self.rename[old] + key.strip("/")[len(old.strip("/")) :]).strip("/")
        return key


def with_task(episode: Episode, key: str) -> Episode:
    """Returns the episode with the first value under a key as its task."""
    if key in episode.context:
        return episode.replace(task=as_text(episode.context[key]))
    if key not in episode.steps:
        raise ConfigError(
            f"task_key: episode {episode.name} has no {key!r}.{did_you_mean(key, episode.steps)}"
        )
    head, stream = peek(episode.steps[key])
    return episode.replace(task="".join(map(as_text, head)), steps={**episode.steps, key: stream})
