"""Running each method's trials once, and reporting and filming them."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.errors import ConfigError
from tensor2robot.research import experiment, trials
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.bench import (
    Bench,
    ChunkPolicy,
    Outcome,
    Shown,
    summarize_trials,
)
from tensor2robot.research.metaworld.few_shot.methods import Adapt

MAIN = "success"

_FORMAT_VERSION = 1

_log = logging.getLogger("tensor2robot")


class Scores:
    """Each metric's trials. They are kept in `folder`, so that a stopped run goes on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.outcomes: dict[str, Outcome] = {}
        self.metrics: experiment.Metrics = {}

    def measure(
        self,
        metric: str,
        bench: Bench,
        prepare: Callable[[], Adapt],
        shown: Shown,
        count: int,
        is_late: bool = False,
    ) -> None:
        """Runs `count` trials a draw of the method that `prepare` trains, unless they are kept."""
        if not (path := self._folder / f"{metric}.json").exists():
            outcome = dataclasses.asdict(bench.run(prepare(), shown, count, metric, is_late))
            self._folder.mkdir(parents=True, exist_ok=True)
            fs.write_json(path, {k: v.tolist() for k, v in outcome.items()}, _FORMAT_VERSION)
        stored = fs.read_json(path, ConfigError, _FORMAT_VERSION)
        fields = (np.array(stored[field.name]) for field in dataclasses.fields(Outcome))
        self.outcomes[metric] = Outcome(*fields)
        self.metrics[metric] = summarize_trials(self.outcomes[metric].success)
        _log.info("%s: %.3f", metric, self.metrics[metric]["mean"])

    def measure_hardships(
        self, bench: Bench, prepare: Callable[[], Adapt], num_demos: int, count: int
    ) -> None:
        """The main method on another kind's demonstrations, and on observations four steps old."""
        self.measure(f"{MAIN}_wrong_demos", bench, prepare, bench.wrong(num_demos), count)
        self.measure(f"{MAIN}_late", bench, prepare, bench.first(num_demos), count, is_late=True)

    def by_kind(self, kinds: Sequence[str]) -> experiment.Metrics:
        """The metrics so far, for each kind alone."""
        return {
            f"{metric}_{kind}": summarize_trials(outcome.success[row : row + 1])
            for metric, outcome in self.outcomes.items()
            for row, kind in enumerate(kinds)
        }


def film(path: Path, bench: Bench, adapt: Adapt, num_demos: int) -> None:
    """Each kind's first trial, whatever its outcome."""
    scenes = []
    for kind, env in bench.envs.items():
        policy = ChunkPolicy(adapt(*scene.samples_of(bench.demos(kind, 0, num_demos))))
        scenes.append({kind: trials.play(env, policy, bench.layout(kind, 0, 0), film=True)})
    trials.save_gif(path, scenes)
