"""New episodes of one task, read as the task itself would read them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tensor2robot.errors import ConfigError
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import FEATURES, LABELS, under
from tensor2robot.meta_learning.evaluation.scoring import Record
from tensor2robot.predictors import AbstractPredictor
from tensor2robot.predictors.demonstrations import Episodes, read_one_task
from tensor2robot.predictors.samples import prepare_samples


class NewEpisodes:
    """Stands in for a `TaskDataset`. It takes the cameras' own frames, and no demonstration."""

    def __init__(self, task: AbstractPredictor, episodes: Episodes, name: str | None) -> None:
        self._manifest = dataclasses.replace(
            task.manifest, description=task.description, max_samples=None, binary_values={}
        )
        self._episodes = read_one_task(episodes, self._manifest, name)
        self.names = [self._episodes[0].task]
        known = set(map(_identify, task.demonstrations))
        if seen := [episode.name for episode in self._episodes if _identify(episode) in known]:
            raise ConfigError(
                f"Expected new episodes, but the task was taught from {seen[0]}. Record others."
            )

    def count(self, name: str) -> int:
        return len(self._episodes)

    def read(self, name: str, *_: Any) -> Iterator[Record]:
        for episode in self._episodes:
            samples = prepare_samples([episode], self._manifest).arrays
            yield under(FEATURES, samples), under(LABELS, samples)


def _identify(episode: Demonstration) -> frozenset[tuple[str, bytes]]:
    """Leaves out pictures, which another import may have compressed otherwise."""
    return frozenset((k, v.tobytes()) for k, v in episode.arrays.items() if v.dtype.kind in "bif")
