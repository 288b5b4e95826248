"""A predictor's error on recorded tasks, by task and by the number of demonstrations."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gin
import numpy as np
import tqdm

from tensor2robot.errors import ConfigError, NonFiniteError
from tensor2robot.meta_learning.evaluation.scoring import (
    ErrorFn,
    Record,
    Scorer,
    SquaredError,
    joined,
)
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.meta_learning.tasks.split import name_of
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.rollouts import summarize

if TYPE_CHECKING:
    from tensor2robot.meta_learning.evaluation.fine_tuning import FineTuningControl

ADAPTED, NO_DEMOS, WRONG_DEMOS, FINE_TUNED = "adapted", "no_demos", "wrong_demos", "fine_tuned"
_DEFAULT_DEMOS = (1, 2, 4)

# Each record's errors, over the draws in which it was scored, by (condition, demonstrations).
Errors = dict[tuple[str, int], dict[int, list[float]]]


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
    label_key: str | None = None,
    error_fn: ErrorFn | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Adapts on some of each task's records, and measures the error on the others.

    The same records are scored in every condition: `adapted`, `no_demos`, `wrong_demos` (another
    task's) and `fine_tuned`. A predictor that does not adapt has `no_demos` alone.

    Args:
      predictor: Of the model before adapting.
      dataset: Each record, or episode, is one demonstration.
      tasks: The held-out ones, such as `load_task_split(model_dir)["test"]`. None: all.
      num_demos: The numbers of demonstrations to try. None: those of 1, 2 and 4 that fit.
      fine_tuning: Adds that control.
      num_draws: How many times to draw each task's demonstrations.
      output_key: The prediction to score. None: the label's own, or else `inference_output`.
      label_key: The label to compare it with. None: the first.
      error_fn: In place of their mean squared difference: takes one record's (outputs, labels).
      seed: Decides the draws.

    Returns:
      JSON data. `metrics` has a summary over tasks for each `<condition>/<demonstrations>`, and
      `tasks` the same for each task, over its records. `gains` has, for each control, its error
      minus the adapted one, task by task. `diverged` counts the draws in which adapting did.
    """
    names = list(dict.fromkeys(map(name_of, dataset.names if tasks is None else tasks)))
    if isinstance(tasks, str) or not names or num_draws < 1:
        raise ConfigError(
            f"Expected a list of tasks and 1 or more draws, found {tasks!r} and {num_draws}"
        )
    counts = _counts(num_demos, min(map(dataset.count, names))) if predictor.can_adapt else []
    if not counts and (num_demos or fine_tuning):
        raise ConfigError(f"{predictor.model_path} does not adapt, so it takes no demonstrations")
    unadapted = predictor.adapt() if counts else predictor
    scorer = Scorer(dataset, unadapted, error_fn or SquaredError(output_key, label_key), seed)
    scorer.check_sizes(names, max(counts, default=0))
    settings = None
    if fine_tuning:
        scorer.errors(unadapted.predict, scorer.read(names[0])[:1])  # Fail before pre-training.
        settings = fine_tuning.prepare(scorer, names, counts)
    trial = _Trial(scorer, predictor, unadapted, counts, num_draws if counts else 1, fine_tuning)

    by_task = {}
    # Each task's wrong demonstrations are those of the one before, in a shuffled ring.
    ring = [names[index] for index in np.random.default_rng(seed).permutation(len(names))]
    wrong = trial.demos(ring[-1], scorer.read(ring[-1])) if counts and len(ring) > 1 else None
    for name in tqdm.tqdm(ring, "Scoring", unit="task", disable=None, leave=False):
        records = scorer.read(name)
        try:
            errors = trial.run(name, records, wrong)
            by_task[name] = {
                f"{condition}/{count}": summarize(map(np.mean, by_record.values()))
                for (condition, count), by_record in errors.items()
            }
        except NonFiniteError as error:
            raise NonFiniteError(f"Task {name!r}: {error}") from error
        wrong = wrong and trial.demos(name, records)
    if counts:
        unadapted.close()
    return {
        "model_path": predictor.model_path,
        "global_step": predictor.global_step,
        "error": "mean squared error" if error_fn is None else "error",
        "seed": seed,
        "num_demos": counts,
        **_over_tasks([by_task[name] for name in names], counts),
        "diverged": trial.diverged,
        "fine_tuning": settings,
        "tasks": {name: by_task[name] for name in names},
    }


class _Trial:
    def __init__(
        self,
        scorer: Scorer,
        predictor: AbstractPredictor,
        unadapted: AbstractPredictor,
        counts: list[int],
        num_draws: int,
        fine_tuning: "FineTuningControl | None",
    ) -> None:
        self._scorer, self._predictor, self._unadapted = scorer, predictor, unadapted
        self._counts, self._most = counts, max(counts, default=0)
        self._num_draws, self._fine_tuning = num_draws, fine_tuning
        self.diverged = 0

    def demos(self, name: str, records: list[Record]) -> list[list[Record]]:
        """The demonstrations of each draw."""
        orders = (self._scorer.order(name, draw) for draw in range(self._num_draws))
        return [[records[index] for index in order[: self._most]] for order in orders]

    def run(self, name: str, records: list[Record], wrong: list[list[Record]] | None) -> Errors:
        errors: Errors = collections.defaultdict(lambda: collections.defaultdict(list))

        def score(
            condition: str, count: int, predict: Callable[..., Any], asked: list[int]
        ) -> None:
            found = self._scorer.errors(predict, [records[index] for index in asked])
            for index, error in zip(asked, found, strict=True):
                errors[condition, count][index].append(error)

        for draw, shown in enumerate(self.demos(name, records)):
            add = functools.partial(score, asked=self._scorer.order(name, draw)[self._most :])
            add(NO_DEMOS, 0, self._unadapted.predict)
            for count in self._counts:
                with self._predictor.adapt(*joined(shown[:count])) as adapted:
                    add(ADAPTED, count, adapted.predict)
                    self.diverged += bool(adapted.report.get("diverged"))
                if wrong:
                    with self._predictor.adapt(*joined(wrong[draw][:count])) as misled:
                        add(WRONG_DEMOS, count, misled.predict)
                if self._fine_tuning:
                    add(FINE_TUNED, count, self._fine_tuning.fine_tune(shown[:count]))
        return errors


def _counts(num_demos: Sequence[int] | None, smallest_task: int) -> list[int]:
    if num_demos is None:
        return [count for count in _DEFAULT_DEMOS if count < smallest_task or count == 1]
    counts = [num_demos] if isinstance(num_demos, int) else sorted(set(num_demos))
    if not counts or counts[0] < 0 or counts[-1] < 1:
        raise ConfigError(f"num_demos: expected counts such as [1, 4], found {num_demos}")
    return [count for count in counts if count]  # With none, it is scored in any case.


def _over_tasks(results: list[dict[str, Any]], counts: list[int]) -> dict[str, Any]:
    means = {key: np.array([result[key]["mean"] for result in results]) for key in results[0]}
    gains = {
        f"{control}/{count}": summarize(means[key] - means[f"{ADAPTED}/{count}"])
        for count in counts
        for control in (NO_DEMOS, WRONG_DEMOS, FINE_TUNED)
        if (key := f"{control}/{0 if control == NO_DEMOS else count}") in means
    }
    return {"metrics": {key: summarize(values) for key, values in means.items()}, "gains": gains}
