"""Choosing and renaming an importer's streams and episodes."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensor2robot.data.importers.actions import infer_parts, with_actions
from tensor2robot.data.importers.episode import Episode, as_text, matches, peek
from tensor2robot.data.storage import some
from tensor2robot.errors import ConfigError, did_you_mean


@dataclasses.dataclass(frozen=True)
class Selection:
    """The arguments of `import_episodes` that have these names."""

    keys: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    task: str | None = None
    task_key: str | None = None
    split: str | None = None
    actions: Mapping[str, Any] | None = None

    def apply(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Yields the chosen episodes. A name that matched nothing is an error at the end."""
        keys: dict[str, None] = {}
        splits: set[str] = set()
        for episode in episodes:
            splits.update(episode.splits)
            keys |= dict.fromkeys([*episode.steps, *episode.context])
            if self.split is None or self.split in episode.splits:
                yield self._select(episode)
        if self.split is not None and self.split not in splits:
            raise ConfigError(f"split: expected one of {sorted(splits)}, found {self.split!r}")
        if self.actions:
            keys["action"] = None
        for pattern in [*self.keys, *self.exclude, *self.rename]:
            if keys and not any(matches(key, pattern) for key in keys):
                raise ConfigError(
                    f"No stream matches {pattern!r}; there are {some(keys, str)}."
                    + did_you_mean(pattern, keys)
                )

    def _select(self, episode: Episode) -> Episode:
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
            for field in ("steps", "context", "columns", "rates", "specs", "is_depth")
        }
        fields["parts"] = dict(episode.describe().select(names).parts)
        task = episode.task if self.task is None else self.task
        return infer_parts(episode.replace(**fields, task=task))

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
