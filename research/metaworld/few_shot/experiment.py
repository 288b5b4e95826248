"""Meta-train on 45 task types, and adapt to five others from five demonstrations each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from matplotlib.figure import Figure

from tensor2robot.meta_learning.experiments import runs
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.bench import (
    MAIN,
    Bench,
    DrawDemos,
    Outcome,
    Scores,
    film,
    measure_novelty,
    rank_against,
)
from tensor2robot.research.metaworld.few_shot.methods import Adapt, Lab
from tensor2robot.research.metaworld.few_shot.training_data import (
    FewShotTrainingData,
    move_scene,
    record_task_types,
)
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
    training_types: Sequence[str] | None = None,
    horizon: int = scene.HORIZON,
    demonstrations_dir: str | None = None,
) -> runs.Metrics:
    """Tries a learner and its baselines on new task types, with the same demonstrations.

    Args:
      methods: By the name of its metric. The one named `success` also gets wrong demonstrations
        and late observations, has its novelty measured, and is filmed.
      subset: "test", or "validation" to compare settings on five of the 45, which do not train.
      num_demos: Of a new type.
      num_draws: How many sets of demonstrations each type gets.
      trials_per_draw: How many trials share each set.
      curve_methods: Those that are also tried with other numbers of demonstrations.
      curve_demos: Those numbers. With 2 among them, the second is also chosen by novelty.
      curve_trials_per_draw: For each of those, and with wrong demonstrations or late observations.
      training_types: Limits training to these. None: all that are not held out.
      horizon: The most steps in a trial.
      demonstrations_dir: Keeps the training types' recordings, so that runs can share them.
    """
    training, task_types = scene.split_task_types(subset, training_types)
    recorded = record_task_types(training, Path(demonstrations_dir or out / "demonstrations"))
    lab = Lab(FewShotTrainingData(recorded, move_scene), out, seed)
    bench, scores = Bench(task_types, seed, subset, num_draws, horizon), Scores(out / "trials")
    prepared = functools.cache(lambda name: methods[name](lab))
    metrics, outcomes = scores.metrics, scores.outcomes

    def measure(metric: str, name: str, draw_demos: DrawDemos, count: int) -> None:
        scores.measure(metric, bench, functools.partial(prepared, name), draw_demos, count)

    def with_second_where_unsure(task_type: str, draw: int) -> list:
        demos = bench.demos(task_type, draw, 1)
        predictor = prepared(MAIN)(demos)
        return [*demos, bench.demo_where_unsure(predictor, task_type, draw, _CANDIDATE_STARTS)]

    for name in sorted(methods):
        measure(name, name, bench.first(num_demos), trials_per_draw)
    if MAIN in methods:
        scores.measure_hardships(bench, lambda: prepared(MAIN), num_demos, curve_trials_per_draw)
    by_type = scores.by_type(task_types)
    curves = {name: {num_demos: metrics[name]} for name in curve_methods if name in methods}
    for name, curve in curves.items():
        for count in curve_demos:
            measure(f"{name}_{count}_demos", name, bench.first(count), curve_trials_per_draw)
            curve[count] = metrics[f"{name}_{count}_demos"]
    for name in sorted(methods):
        timing = name.replace(MAIN, "adapt_seconds", 1) if MAIN in name else f"{name}_seconds"
        metrics[timing] = summarize(outcomes[name].adapt_seconds.ravel())
    if MAIN in methods:
        if MAIN in curves and 2 in curve_demos:
            measure(f"{MAIN}_2_demos_unsure", MAIN, with_second_where_unsure, curve_trials_per_draw)
        metrics |= _summarize_novelty(bench, prepared(MAIN), num_demos, outcomes[MAIN])
        draw_curves(curves).savefig(out / "metaworld_few_shot.png")
        film(out / "metaworld_few_shot.gif", bench, prepared(MAIN), num_demos)
    return metrics | by_type


def _summarize_novelty(
    bench: Bench, adapt: Adapt, num_demos: int, outcome: Outcome
) -> runs.Metrics:
    found = dict(measure_novelty(bench, adapt, num_demos))
    # Within each type, or it would only show that some types are both harder and more novel.
    ranks = [
        rank
        for novelty, success in zip(outcome.early_novelty, outcome.success, strict=True)
        if success.any()
        for rank in rank_against(novelty[~success], novelty[success])
    ]
    if ranks:
        found["novelty_failure_auroc"] = ranks
    return runs.summarize_results(found)


_LABELS = {"success": "Meta-learned kernel", "success_fine_tuned": "Pre-trained, then fine-tuned"}


def draw_curves(curves: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> Figure:
    """Draws, for each method, the `mean` and `ci95` of each number of demonstrations."""
    figure = runs.create_figure(6, 3.6)
    axes = figure.subplots()
    for name, curve in curves.items():
        counts = sorted(curve)
        means, errors = ([100 * curve[n][key] for n in counts] for key in ("mean", "ci95"))
        axes.errorbar(counts, means, errors, marker="o", capsize=3, label=_LABELS.get(name, name))
    counts = sorted({count for curve in curves.values() for count in curve})
    axes.set(xscale="log", ylim=(0, 100), xlabel="Demonstrations", ylabel="Success (%)")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    axes.set_title("New Meta-World task types")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure
