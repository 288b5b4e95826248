"""A predictor's error on recorded tasks, by task and by the number of demonstrations."""

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tqdm

from tensor2robot.data.schema import name_of
from tensor2robot.errors import ConfigError, NonFiniteError, SpecError
from tensor2robot.meta_learning.evaluation.baselines import (
    BLINDINGS,
    LOOKUPS,
    MOTIONS,
    ActionKinds,
    Baselines,
    Predictions,
    find_action_kinds,
    replace_pictures,
)
from tensor2robot.meta_learning.evaluation.fine_tuning import FineTuningControl
from tensor2robot.meta_learning.evaluation.scoring import (
    ErrorFn,
    Predict,
    Record,
    Scorer,
    SquaredError,
    join_records,
    try_adapting,
)
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.policies.mapping import action_labels
from tensor2robot.policies.policy import describe, needs_task, seed_noise
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays, check_finite
from tensor2robot.rollouts.reports import summarize
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.window import CHUNK_MASK

ADAPTED, NO_DEMOS, WRONG_DEMOS, FINE_TUNED = "adapted", "no_demos", "wrong_demos", "fine_tuned"

# By `<condition>/<demonstrations>`, a row for each record: its error, each label's and column's.
Errors = dict[str, np.ndarray]


class Trials:
    """Scores the same records in every condition. `evaluate_recorded_tasks` has the arguments."""

    def __init__(
        self,
        scorer: Scorer,
        predictor: AbstractPredictor,
        unadapted: AbstractPredictor,
        counts: list[int],
        num_draws: int,
        fine_tuning: FineTuningControl | None,
        baselines: Baselines | None,
        num_columns: int,
    ) -> None:
        self._scorer, self._predictor, self._unadapted = scorer, predictor, unadapted
        self._counts, self._most = counts, max(counts, default=0)
        self._num_draws, self._fine_tuning, self._baselines = num_draws, fine_tuning, baselines
        self._num_columns, self.diverged = num_columns, 0

    def draw_demos(self, name: str, records: list[Record]) -> list[list[Record]]:
        """The demonstrations of each draw."""
        orders = (self._scorer.order(name, draw) for draw in range(self._num_draws))
        return [[records[index] for index in order[: self._most]] for order in orders]

    def run(self, name: str, records: list[Record], wrong: list[list[Record]] | None) -> Errors:
        """Each record's errors are its means over the draws in which it was scored."""
        found: dict[str, dict[int, list[list[float]]]] = collections.defaultdict(dict)
        for draw, demos in enumerate(self.draw_demos(name, records)):
            indices = self._scorer.order(name, draw)[self._most :]
            queries = [records[index] for index in indices]
            for key, rows in self._draw(demos, wrong[draw] if wrong else None, queries).items():
                for index, row in zip(indices, rows, strict=True):
                    found[key].setdefault(index, []).append(row)
        return {k: np.array([np.mean(r, 0) for r in rows.values()]) for k, rows in found.items()}

    def _draw(
        self, demos: list[Record], wrong: list[Record] | None, queries: list[Record]
    ) -> dict[str, list[list[float]]]:
        def score(predict: Predict, records: list[Record] = queries) -> list[list[float]]:
            return self._errors(self._scorer.outputs(predict, records), records)

        def adapt_and_score(records: list[Record], sets: dict[str, list[Record]]) -> bool:
            adapted, has_diverged = try_adapting(self._predictor.adapt, *join_records(records))
            with contextlib.nullcontext(self._unadapted) if has_diverged else adapted as model:
                errors.update({key: score(model.predict, own) for key, own in sets.items()})
            return has_diverged

        errors = {f"{NO_DEMOS}/0": score(self._unadapted.predict)}
        blinded = replace_pictures(queries) if self._baselines else {}
        if not self._counts:
            errors |= {f"{k}/0": score(self._unadapted.predict, own) for k, own in blinded.items()}
        if self._baselines:
            errors |= self._score_baselines(self._baselines.from_past_actions(queries), 0, queries)
        for count in self._counts:
            sets = {f"{name}/{count}": own for name, own in {ADAPTED: queries, **blinded}.items()}
            self.diverged += adapt_and_score(demos[:count], sets)
            if wrong:
                adapt_and_score(wrong[:count], {f"{WRONG_DEMOS}/{count}": queries})
            if self._fine_tuning:
                errors[f"{FINE_TUNED}/{count}"] = score(self._fine_tuning.fine_tune(demos[:count]))
            if self._baselines:
                looked_up = self._baselines.from_demonstrations(demos[:count], queries)
                errors |= self._score_baselines(looked_up, count, queries)
        return errors

    def _score_baselines(
        self, predictions: Predictions, count: int, queries: list[Record]
    ) -> dict[str, list[list[float]]]:
        try:
            return {f"{name}/{count}": self._errors(x, queries) for name, x in predictions.items()}
        except KeyError as error:
            if self._baselines:
                reason = f"error_fn reads {error}, which only the model predicts"
                self._baselines.leave_out([*MOTIONS, *LOOKUPS], reason)
            return {}

    def _errors(self, outputs: Iterable[Arrays], queries: list[Record]) -> list[list[float]]:
        error_fn = self._scorer.error_fn
        rows = []
        for found, (_, labels) in zip(outputs, queries, strict=True):
            rows.append([float(error_fn(found, labels))])
            if isinstance(error_fn, SquaredError):
                rows[-1] += [*error_fn.by_label(found, labels).values()]
                rows[-1] += error_fn.by_column(found, labels).tolist()[: self._num_columns]
        return rows


_DEFAULT_DEMOS, _MOST_COLUMNS = (1, 2, 4), 32

Summaries = dict[str, dict[str, Any]]


@gin.configurable
def evaluate_recorded_tasks(
    predictor: AbstractPredictor,
    dataset: TaskDataset,
    tasks: Sequence[str] | None = None,
    num_demos: Sequence[int] | None = None,
    *,
    fine_tuning: FineTuningControl | None = None,
    num_draws: int = 3,
    output_key: str | None = None,
    label_key: str | Sequence[str] | None = None,
    error_fn: ErrorFn | None = None,
    seed: int = 0,
    actions: ActionKinds = None,
    controls: bool = True,
    split: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Any]:
    """Adapts on some of each task's records, and measures the error on the others.

    The same records are scored in every condition: `adapted`, `no_demos`, `wrong_demos` (another
    task's) and `fine_tuned`. A predictor that does not adapt has `no_demos` alone. The baselines
    that need no training are scored on them too: `still`, `constant_velocity` and, from the same
    demonstrations, `nearest_neighbor` and `plain_kernel`. A model with cameras is also given their
    mean picture, as `no_camera`, and another record's, as `other_pictures`.

    Args:
      predictor: Of the model before adapting.
      dataset: Each record, or episode, is one demonstration.
      tasks: Those to score. None: the test tasks of `split`, or with no split, all.
      num_demos: The numbers of demonstrations to try. None: those of 1, 2 and 4 that fit.
      fine_tuning: Adds that baseline.
      num_draws: How many times to draw each task's demonstrations.
      output_key: The prediction to score. None: each label's own, or else `inference_output`.
      label_key: The label, or the labels, to score. None: all that the model predicts, which
        must cover the action.
      error_fn: In place of their mean squared difference: takes one record's (outputs, labels).
      seed: Decides the draws, and the noise of a model that samples its actions.
      actions: "absolute" if an action is a target, such as a pose, or "relative" if it is a change
        or a velocity. A list gives each number its own kind, and a dict each label. None: as the
        data's description says, or else both ways, as `..._if_absolute` and `..._if_relative`.
      controls: Whether to score the baselines that need no training.
      split: The run's, from `load_task_split`. Only with it can the report call tasks held out.

    Returns:
      JSON data. `metrics` has a summary over tasks for each `<condition>/<demonstrations>`, and
      `tasks` the same for each task, over its records. `controls` has those two for the baselines
      that need no training, and why any was `left_out`. `by_label` has each of several `labels`
      alone, and `by_column` each column's mean absolute error, if there are at most 32.
      `gains` has each baseline's error minus the model's, task by task. `subsets` says where
      `split` has each task, and `held_out` is True, False, or None if that is not known.
    """
    if tasks is None:
        tasks = dataset.names if split is None else split["test"]
    names = list(dict.fromkeys(map(name_of, tasks)))
    if isinstance(tasks, str) or not names or num_draws < 1:
        raise ConfigError(
            f"Expected a list of tasks and 1 or more draws, found {tasks!r} and {num_draws}"
        )
    counts = (
        _choose_counts(num_demos, min(map(dataset.count, names))) if needs_task(predictor) else []
    )
    if not counts and (num_demos or fine_tuning):
        raise ConfigError(
            f"{predictor.model_path} does not adapt, or has its task, so it takes no demonstrations"
        )
    seed_noise(predictor, seed)
    with predictor.adapt() if counts else contextlib.nullcontext(predictor) as unadapted:
        specs = {k: ArraySpec.of(spec) for k, spec in unadapted.get_label_specification().items()}
        described = describe(unadapted).parts
        parts = {key: described.get(spec.name or key, ()) for key, spec in specs.items()}
        squared = SquaredError(output_key, label_key, action_labels(specs), parts)
        scorer = Scorer(dataset, unadapted, error_fn or squared, seed)
        scorer.check_sizes(names, max(counts, default=0))
        pairs, possible = _try_one_record(scorer, unadapted, names[0], squared, actions)
        baselines = possible if controls else None
        settings = fine_tuning.prepare(scorer, names, counts) if fine_tuning else None
        draws = num_draws if counts else 1
        labels = [] if error_fn else list(pairs)
        columns = _name_columns(labels, specs, scorer)
        trials = Trials(
            scorer, predictor, unadapted, counts, draws, fine_tuning, baselines, len(columns)
        )
        errors = _run(trials, scorer, names, bool(counts))

    keys = [k for k in errors[names[0]] if all(k in own for own in errors.values())]
    keys = [key for key in keys if baselines is None or baselines.is_kept(key)]
    own = [key for key in keys if not key.startswith((*MOTIONS, *LOOKUPS, *BLINDINGS))]
    return {
        "model_path": predictor.model_path,
        "global_step": predictor.global_step,
        "error": "mean squared error" if error_fn is None else "error",
        "labels": labels,
        "seed": seed,
        **_place_in_split(names, split or {}),
        "num_demos": counts,
        **_summarize_errors(errors, own),
        "controls": baselines
        and {
            "actions": actions,
            **_summarize_errors(errors, [key for key in keys if key not in own]),
            "left_out": baselines.left_out,
        },
        "by_label": {
            label: {key: summarize(_means(errors, key, column)) for key in keys}
            for column, label in enumerate(labels, 1)
            if len(labels) > 1
        },
        "by_column": {
            name: {key: float(_means(errors, key, column).mean()) for key in keys}
            for column, name in enumerate(columns, 1 + len(labels))
        },
        "gains": _summarize_gains(errors, keys, counts),
        "diverged": trials.diverged,
        "fine_tuning": settings,
    }


def _name_columns(labels: list[str], specs: Mapping[str, ArraySpec], scorer: Scorer) -> list[str]:
    names: list[str] = []
    for key in labels:
        shape = specs[key].shape[CHUNK_MASK in specs :]
        size = shape[-1] if shape else 1
        own = scorer.description.columns.get(specs[key].name or key, ())
        if not size or (specs[key].is_sequence and not shape):
            return []
        names += [f"{key}[{own[n] if len(own) == size else n}]" for n in range(size)]
    return names if len(names) <= _MOST_COLUMNS else []


def _place_in_split(names: list[str], split: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    known = {name_of(name): subset for subset, members in split.items() for name in members}
    subsets = {name: known.get(name) for name in names}
    if set(names) & set(map(name_of, split.get("train", ()))):
        return {"subsets": subsets, "held_out": False}
    return {"subsets": subsets, "held_out": True if all(subsets.values()) else None}


def _try_one_record(
    scorer: Scorer, model: AbstractPredictor, task: str, squared: SquaredError, actions: ActionKinds
) -> tuple[dict[str, str], Baselines]:
    """Fails before any long work. Returns each scored label's output key, and the baselines."""
    _, labels = record = scorer.read(task)[0]
    (outputs,) = scorer.outputs(model.predict, [record])
    scorer.error_fn(outputs, labels)
    try:
        squared(outputs, labels)
    except (ConfigError, SpecError):  # Only the user's own error_fn knows what to compare.
        baselines = Baselines({}, labels, None, False)
        baselines.leave_out([*MOTIONS, *LOOKUPS], "no prediction has the form of a label")
        return {}, baselines
    pairs, window = squared.pairs(outputs, labels), model.episode_window
    actions = actions or find_action_kinds({key: squared.parts[key] for key in pairs})
    return pairs, Baselines(pairs, labels, actions, bool(window and window.chunk))


def _run(trials: Trials, scorer: Scorer, names: list[str], adapts: bool) -> dict[str, Errors]:
    errors = {}
    # Each task's wrong demonstrations are those of the one before, in a shuffled ring.
    ring = [names[index] for index in np.random.default_rng(scorer.seed).permutation(len(names))]
    wrong = trials.draw_demos(ring[-1], scorer.read(ring[-1])) if adapts and len(ring) > 1 else None
    for name in tqdm.tqdm(ring, "Scoring", unit="task", disable=None, leave=False):
        records = scorer.read(name)
        try:
            errors[name] = trials.run(name, records, wrong)
            check_finite(errors[name], "The error of")
        except NonFiniteError as error:
            raise NonFiniteError(f"Task {name!r}: {error}") from error
        wrong = wrong and trials.draw_demos(name, records)
    return {name: errors[name] for name in names}


def _choose_counts(num_demos: Sequence[int] | None, smallest_task: int) -> list[int]:
    if num_demos is None:
        return [count for count in _DEFAULT_DEMOS if count < smallest_task or count == 1]
    counts = [num_demos] if isinstance(num_demos, int) else sorted(set(num_demos))
    if not counts or counts[0] < 0 or counts[-1] < 1:
        raise ConfigError(f"num_demos: expected counts such as [1, 4], found {num_demos}")
    return [count for count in counts if count]  # With none, it is scored in any case.


def _means(errors: dict[str, Errors], key: str, column: int = 0) -> np.ndarray:
    return np.array([task[key][:, column].mean() for task in errors.values()])


def _summarize_errors(errors: dict[str, Errors], keys: list[str]) -> dict[str, Summaries]:
    return {
        "metrics": {key: summarize(_means(errors, key)) for key in keys},
        "tasks": {n: {key: summarize(e[key][:, 0]) for key in keys} for n, e in errors.items()},
    }


def _summarize_gains(errors: dict[str, Errors], keys: list[str], counts: list[int]) -> Summaries:
    """Task by task, or for one task, record by record."""

    def list_errors(key: str) -> np.ndarray:
        return _means(errors, key) if len(errors) > 1 else next(iter(errors.values()))[key][:, 0]

    gains = {}
    for count in counts or [0]:
        model = f"{ADAPTED if count else NO_DEMOS}/{count}"
        for key in keys:
            baseline, _, demos = key.rpartition("/")
            if key != model and int(demos) in (0, count):
                gains[f"{baseline}/{count}"] = summarize(list_errors(key) - list_errors(model))
    return gains
