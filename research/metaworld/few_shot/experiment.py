"""Meta-train on 45 kinds of task, and adapt to five others from five demonstrations each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import gin

from tensor2robot.research import experiment
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.bench import (
    Bench,
    Outcome,
    Shown,
    novelty_metrics,
    placements,
)
from tensor2robot.research.metaworld.few_shot.methods import Adapt, Lab
from tensor2robot.research.metaworld.few_shot.picture import draw_curves
from tensor2robot.research.metaworld.few_shot.recordings import record_kinds
from tensor2robot.research.metaworld.few_shot.scoring import MAIN, Scores, film
from tensor2robot.research.metaworld.few_shot.training_data import FewShotTrainingData, moved
from tensor2robot.rollouts import summarize

_CANDIDATE_STARTS = 10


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
      methods: By the name of its metric. The one named `success` also gets wrong demonstrations
        and late observations, has its novelty measured, and is filmed.
      subset: "test", or "validation" to compare settings on five of the 45, which do not train.
      num_demos: Of a new kind.
      num_draws: How many sets of demonstrations each kind gets.
      trials_per_draw: How many trials share each set.
      curve_methods: Those that are also tried with other numbers of demonstrations.
      curve_demos: Those numbers. With 2 among them, the second is also chosen by novelty.
      curve_trials_per_draw: For each of those, and with wrong demonstrations or late observations.
      training_kinds: Limits training to these. None: all that are not held out.
      horizon: The most steps in a trial.
      demonstrations_dir: Keeps the training kinds' recordings, so that runs can share them.

    Returns:
      The success rates, overall and by kind, and how well novelty does.

    Raises:
      ConfigError: If a kind that is held out would train.
    """
    training, kinds = scene.split_kinds(subset, training_kinds)
    recorded = record_kinds(training, Path(demonstrations_dir or out / "demonstrations"))
    lab = Lab(FewShotTrainingData(recorded, moved), out, seed)
    bench, scores = Bench(kinds, seed, subset, num_draws, horizon), Scores(out / "trials")
    prepared = functools.cache(lambda name: methods[name](lab))
    metrics, outcomes = scores.metrics, scores.outcomes

    def measure(metric: str, name: str, shown: Shown, count: int) -> None:
        scores.measure(metric, bench, functools.partial(prepared, name), shown, count)

    def with_second_where_unsure(kind: str, draw: int) -> list:
        predict = prepared(MAIN)(*scene.samples_of(demos := bench.demos(kind, draw, 1)))
        return [*demos, bench.demo_where_unsure(predict, kind, draw, _CANDIDATE_STARTS)]

    for name in sorted(methods):
        measure(name, name, bench.first(num_demos), trials_per_draw)
    if MAIN in methods:
        scores.measure_hardships(bench, lambda: prepared(MAIN), num_demos, curve_trials_per_draw)
    by_kind = scores.by_kind(kinds)
    curves = {name: {num_demos: metrics[name]} for name in curve_methods if name in methods}
    for name, curve in curves.items():
        for count in curve_demos:
            measure(f"{name}_{count}_demos", name, bench.first(count), curve_trials_per_draw)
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
        film(out / "metaworld_few_shot.gif", bench, prepared(MAIN), num_demos)
    return metrics | by_kind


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
