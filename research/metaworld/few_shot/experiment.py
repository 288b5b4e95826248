"""Meta-train on 45 kinds of task, and adapt to five others from five demonstrations each."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import gin
import numpy as np

from tensor2robot import _files
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.research import experiment, trials
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.bench import (
    Bench,
    ChunkPolicy,
    Outcome,
    novelty_metrics,
    placements,
    summarize_trials,
)
from tensor2robot.research.metaworld.few_shot.methods import Adapt, Lab
from tensor2robot.research.metaworld.few_shot.picture import draw_curves
from tensor2robot.research.metaworld.few_shot.training_data import FewShotTrainingData
from tensor2robot.rollouts import summarize

MAIN = "success"

_KINDS = {"test": scene.TEST_KINDS, "validation": scene.VALIDATION_KINDS}
_CANDIDATE_STARTS = 10
_FORMAT_VERSION = 1

_log = logging.getLogger("tensor2robot")


@gin.configurable
def run_metaworld_few_shot(
    out: Path,
    seed: int,
    methods: Mapping[str, Callable[[Lab], Adapt]] = gin.REQUIRED,
    subset: str = "test",
    num_demos: int = 5,
    num_draws: int = 5,
    trials_per_draw: int = 10,
    curve_methods: Sequence[str] = (MAIN, "success_fine_tuned"),
    curve_demos: Sequence[int] = (1, 2, 10),
    curve_trials_per_draw: int = 2,
    training_kinds: Sequence[str] | None = None,
    horizon: int = scene.HORIZON,
    demonstrations_dir: str | None = None,
) -> experiment.Metrics:
    """Tries a learner and its controls on new kinds of task, with the same demonstrations.

    Args:
      out: The run's folder.
      seed: Of training, of the new kinds' demonstrations, and of the trials' layouts.
      methods: By the name of its metric. The one named `success` also gets wrong demonstrations,
        has its novelty measured, and is filmed.
      subset: "test", or "validation" to compare settings on five of the 45, which do not train.
      num_demos: Of a new kind.
      num_draws: How many sets of demonstrations each kind gets.
      trials_per_draw: How many trials share each set.
      curve_methods: Those that are also tried with other numbers of demonstrations.
      curve_demos: Those numbers. With 2 among them, the second is also chosen by novelty.
      curve_trials_per_draw: For each of those, and with wrong demonstrations.
      training_kinds: Limits training to these. None: all that are not held out.
      horizon: The most steps in a trial.
      demonstrations_dir: Keeps the training kinds' recordings, so that runs can share them.

    Returns:
      The success rates, overall and by kind, and how well novelty does.

    Raises:
      ConfigError: If a kind that is held out would train.
    """
    kinds = _KINDS[check_choice("subset", subset, _KINDS)]
    allowed = [kind for kind in scene.all_kinds() if kind not in (*kinds, *scene.TEST_KINDS)]
    training = [check_choice("training_kinds", k, allowed) for k in training_kinds or allowed]
    data = FewShotTrainingData(training, Path(demonstrations_dir or out / "demonstrations"))
    lab, bench = Lab(data, out, seed), Bench(kinds, seed, subset, num_draws, horizon)
    prepared = functools.cache(lambda name: methods[name](lab))
    metrics, outcomes = {}, {}

    def measure(metric: str, name: str, shown: Callable[..., list], count: int) -> None:
        path = out / "trials" / f"{metric}.json"
        outcomes[metric] = _kept(path, lambda: bench.run(prepared(name), shown, count, metric))
        metrics[metric] = summarize_trials(outcomes[metric].success)
        _log.info("%s: %.3f", metric, metrics[metric]["mean"])

    def first(count: int) -> Callable[..., list]:
        return functools.partial(bench.demos, count=count)

    def wrong(kind: str, draw: int) -> list:
        other = kinds[(kinds.index(kind) + 1 + draw % (len(kinds) - 1)) % len(kinds)]
        return bench.demos(other, draw, num_demos)

    def with_second_where_unsure(kind: str, draw: int) -> list:
        predict = prepared(MAIN)(*scene.samples_of(demos := bench.demos(kind, draw, 1)))
        return [*demos, bench.demo_where_unsure(predict, kind, draw, _CANDIDATE_STARTS)]

    for name in sorted(methods):
        measure(name, name, first(num_demos), trials_per_draw)
    if MAIN in methods:
        measure(f"{MAIN}_wrong_demos", MAIN, wrong, curve_trials_per_draw)
    by_kind = {
        f"{metric}_{kind}": summarize_trials(outcome.success[row : row + 1])
        for metric, outcome in outcomes.items()
        for row, kind in enumerate(kinds)
    }
    curves = {name: {num_demos: metrics[name]} for name in curve_methods if name in methods}
    for name, curve in curves.items():
        for count in curve_demos:
            measure(f"{name}_{count}_demos", name, first(count), curve_trials_per_draw)
            curve[count] = metrics[f"{name}_{count}_demos"]
    for name in sorted(methods):
        metrics[name.replace(MAIN, "adapt_seconds", 1) if MAIN in name else f"{name}_seconds"] = (
            summarize(outcomes[name].adapt_seconds.ravel())
        )
    if MAIN in methods:
        if MAIN in curves and 2 in curve_demos:
            measure(f"{MAIN}_2_demos_unsure", MAIN, with_second_where_unsure, curve_trials_per_draw)
        metrics |= _novelty(bench, prepared(MAIN), num_demos, outcomes[MAIN])
        draw_curves(curves).savefig(out / "metaworld_few_shot.png")
        _film(out / "metaworld_few_shot.gif", bench, prepared(MAIN), num_demos)
    return metrics | by_kind


def _kept(path: Path, run: Callable[[], Outcome]) -> Outcome:
    """Runs the trials, unless an earlier call did."""
    if not path.exists():
        results = {key: value.tolist() for key, value in dataclasses.asdict(run()).items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        _files.write_json(path, results, _FORMAT_VERSION)
    stored = _files.read_json(path, ConfigError, _FORMAT_VERSION)
    return Outcome(*(np.array(stored[field.name]) for field in dataclasses.fields(Outcome)))


def _novelty(bench: Bench, adapt: Adapt, num_demos: int, outcome: Outcome) -> experiment.Metrics:
    found = dict(novelty_metrics(bench, adapt, num_demos))
    # Within each kind, or it would only show that some kinds are both harder and more novel.
    ranks = [
        rank
        for novelty, success in zip(outcome.early_novelty, outcome.success, strict=True)
        if success.any()
        for rank in placements(novelty[~success], novelty[success])
    ]
    found |= {"novelty_failure_auroc": ranks} if ranks else {}
    return {name: summarize(values) for name, values in found.items()}


def _film(path: Path, bench: Bench, adapt: Adapt, num_demos: int) -> None:
    """Each kind's first trial, whatever its outcome."""
    scenes = []
    for kind, env in bench.envs.items():
        policy = ChunkPolicy(adapt(*scene.samples_of(bench.demos(kind, 0, num_demos))))
        scenes.append({kind: trials.play(env, policy, bench.layout(kind, 0, 0), film=True)})
    trials.save_gif(path, scenes)
