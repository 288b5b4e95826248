"""A predictor's error on recorded tasks, by task and by the number of demonstrations."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gin
import numpy as np
import tqdm

from tensor2robot.data.schema import name_of
from tensor2robot.errors import ConfigError, NonFiniteError, SpecError
from tensor2robot.meta_learning.evaluation.controls import LOOKUPS, MOTIONS, Controls
from tensor2robot.meta_learning.evaluation.motion_controls import ActionKinds
from tensor2robot.meta_learning.evaluation.scoring import ErrorFn, Scorer
from tensor2robot.meta_learning.evaluation.squared_error import SquaredError
from tensor2robot.meta_learning.evaluation.trials import ADAPTED, NO_DEMOS, Errors, Trials
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.policies.outputs import action_labels
from tensor2robot.policies.policy import needs_task, seed_noise
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import check_finite
from tensor2robot.rollouts.statistics import summarize
from tensor2robot.specs.array_spec import ArraySpec

if TYPE_CHECKING:
    from tensor2robot.meta_learning.evaluation.fine_tuning import FineTuningControl

_DEFAULT_DEMOS = (1, 2, 4)

Summaries = dict[str, dict[str, Any]]


@gin.configurable
def evaluate_recorded_tasks(
    predictor: AbstractPredictor,
    dataset: TaskDataset,
    tasks: Sequence[str] | None = None,
    num_demos: Sequence[int] | None = None,
    *,
    fine_tuning: "FineTuningControl | None" = None,
    num_draws: int = 3,
    output_key: str | None = None,
    label_key: str | Sequence[str] | None = None,
    error_fn: ErrorFn | None = None,
    seed: int = 0,
    actions: ActionKinds = None,
    controls: bool = True,
) -> dict[str, Any]:
    """Adapts on some of each task's records, and measures the error on the others.

    The same records are scored in every condition: `adapted`, `no_demos`, `wrong_demos` (another
    task's) and `fine_tuned`. A predictor that does not adapt has `no_demos` alone. The controls
    that need no training are scored on them too: `still`, `constant_velocity` and, from the same
    demonstrations, `nearest_neighbor` and `plain_kernel`.

    Args:
      predictor: Of the model before adapting.
      dataset: Each record, or episode, is one demonstration.
      tasks: The held-out ones, such as `load_task_split(model_dir)["test"]`. None: all.
      num_demos: The numbers of demonstrations to try. None: those of 1, 2 and 4 that fit.
      fine_tuning: Adds that control.
      num_draws: How many times to draw each task's demonstrations.
      output_key: The prediction to score. None: each label's own, or else `inference_output`.
      label_key: The label, or the labels, to score. None: all that the model predicts, which
        must cover the action.
      error_fn: In place of their mean squared difference: takes one record's (outputs, labels).
      seed: Decides the draws, and the noise of a model that samples its actions.
      actions: "absolute" if an action is a target, such as a pose, or "relative" if it is a change
        or a velocity. A list gives each number its own kind, and a dict each label. None: `still`
        and `constant_velocity` are scored both ways, as `..._if_absolute` and `..._if_relative`.
      controls: Whether to score the controls that need no training.

    Returns:
      JSON data. `metrics` has a summary over tasks for each `<condition>/<demonstrations>`, and
      `tasks` the same for each task, over its records. `controls` has those two for the controls
      that need no training, and why any was `left_out`. `labels` lists what was scored, and if
      there are several, `by_label` has each one's own summaries. `gains` has, for each control, its
      error minus the model's, task by task. `diverged` counts the draws in which adapting did.

    Raises:
      ConfigError: If an argument does not suit the model, or a label has no prediction.
      DataError: If a task is missing, or has no record to spare for scoring.
      NonFiniteError: If an error is NaN or infinite.
    """
    names = list(dict.fromkeys(map(name_of, dataset.names if tasks is None else tasks)))
    if isinstance(tasks, str) or not names or num_draws < 1:
        raise ConfigError(
            f"Expected a list of tasks and 1 or more draws, found {tasks!r} and {num_draws}"
        )
    counts = _counts(num_demos, min(map(dataset.count, names))) if needs_task(predictor) else []
    if not counts and (num_demos or fine_tuning):
        raise ConfigError(
            f"{predictor.model_path} does not adapt, or has its task, so it takes no demonstrations"
        )
    seed_noise(predictor, seed)
    with predictor.adapt() if counts else contextlib.nullcontext(predictor) as unadapted:
        specs = {k: ArraySpec.of(spec) for k, spec in unadapted.get_label_specification().items()}
        squared = SquaredError(output_key, label_key, action_labels(specs))
        scorer = Scorer(dataset, unadapted, error_fn or squared, seed)
        scorer.check_sizes(names, max(counts, default=0))
        pairs, possible = _try_one_record(scorer, unadapted, names[0], squared, actions)
        untrained = possible if controls else None
        settings = fine_tuning.prepare(scorer, names, counts) if fine_tuning else None
        draws = num_draws if counts else 1
        trials = Trials(scorer, predictor, unadapted, counts, draws, fine_tuning, untrained)
        errors = _run(trials, scorer, names, bool(counts))

    keys = [k for k in errors[names[0]] if untrained is None or untrained.is_kept(k)]
    own = [key for key in keys if not key.startswith((*MOTIONS, *LOOKUPS))]
    labels = [] if error_fn else list(pairs)
    return {
        "model_path": predictor.model_path,
        "global_step": predictor.global_step,
        "error": "mean squared error" if error_fn is None else "error",
        "labels": labels,
        "seed": seed,
        "num_demos": counts,
        **_summaries(errors, own),
        "controls": untrained
        and {
            "actions": actions,
            **_summaries(errors, [key for key in keys if key not in own]),
            "left_out": untrained.left_out,
        },
        "by_label": {
            label: {key: summarize(_means(errors, key, column)) for key in keys}
            for column, label in enumerate(labels if len(labels) > 1 else (), 1)
        },
        "gains": _gains(errors, keys, counts),
        "diverged": trials.diverged,
        "fine_tuning": settings,
    }


def _try_one_record(
    scorer: Scorer, model: AbstractPredictor, task: str, squared: SquaredError, actions: ActionKinds
) -> tuple[dict[str, str], Controls]:
    """Fails before any long work. Returns each scored label's output key, and the controls."""
    _, labels = record = scorer.read(task)[0]
    (outputs,) = scorer.outputs(model.predict, [record])
    scorer.error_fn(outputs, labels)
    try:
        squared(outputs, labels)
    except (ConfigError, SpecError):  # Only the user's own error_fn knows what to compare.
        controls = Controls({}, labels, None, False)
        controls.leave_out([*MOTIONS, *LOOKUPS], "no prediction has the form of a label")
        return {}, controls
    pairs, window = squared.pairs(outputs, labels), model.episode_window
    return pairs, Controls(pairs, labels, actions, bool(window and window.chunk))


def _run(trials: Trials, scorer: Scorer, names: list[str], adapts: bool) -> dict[str, Errors]:
    errors = {}
    # Each task's wrong demonstrations are those of the one before, in a shuffled ring.
    ring = [names[index] for index in np.random.default_rng(scorer.seed).permutation(len(names))]
    wrong = trials.demos(ring[-1], scorer.read(ring[-1])) if adapts and len(ring) > 1 else None
    for name in tqdm.tqdm(ring, "Scoring", unit="task", disable=None, leave=False):
        records = scorer.read(name)
        try:
            errors[name] = trials.run(name, records, wrong)
            check_finite(errors[name], "The error of")
        except NonFiniteError as error:
            raise NonFiniteError(f"Task {name!r}: {error}") from error
        wrong = wrong and trials.demos(name, records)
    return {name: errors[name] for name in names}


def _counts(num_demos: Sequence[int] | None, smallest_task: int) -> list[int]:
    if num_demos is None:
        return [count for count in _DEFAULT_DEMOS if count < smallest_task or count == 1]
    counts = [num_demos] if isinstance(num_demos, int) else sorted(set(num_demos))
    if not counts or counts[0] < 0 or counts[-1] < 1:
        raise ConfigError(f"num_demos: expected counts such as [1, 4], found {num_demos}")
    return [count for count in counts if count]  # With none, it is scored in any case.


def _means(errors: dict[str, Errors], key: str, column: int = 0) -> np.ndarray:
    return np.array([task[key][:, column].mean() for task in errors.values()])


def _summaries(errors: dict[str, Errors], keys: list[str]) -> dict[str, Summaries]:
    return {
        "metrics": {key: summarize(_means(errors, key)) for key in keys},
        "tasks": {n: {key: summarize(e[key][:, 0]) for key in keys} for n, e in errors.items()},
    }


def _gains(errors: dict[str, Errors], keys: list[str], counts: list[int]) -> Summaries:
    gains = {}
    for count in counts or [0]:
        model = f"{ADAPTED if count else NO_DEMOS}/{count}"
        for key in keys:
            control, _, demos = key.rpartition("/")
            if key != model and int(demos) in (0, count):
                gains[f"{control}/{count}"] = summarize(_means(errors, key) - _means(errors, model))
    return gains
