"""One task under every condition: the model, and each control."""

import collections
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from tensor2robot.meta_learning.evaluation.controls import LOOKUPS, MOTIONS, Controls, Predictions
from tensor2robot.meta_learning.evaluation.scoring import Predict, Record, Scorer, joined
from tensor2robot.meta_learning.evaluation.squared_error import SquaredError
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays

ADAPTED, NO_DEMOS, WRONG_DEMOS, FINE_TUNED = "adapted", "no_demos", "wrong_demos", "fine_tuned"

# By `<condition>/<demonstrations>`, a row for each record: its error, and then each label's.
Errors = dict[str, np.ndarray]


class Tuned(Protocol):
    def fine_tune(self, demonstrations: Sequence[Record]) -> Predict: ...


class Trials:
    """Scores the same records in every condition. `evaluate_recorded_tasks` has the arguments.

    Attributes:
      diverged: In how many draws adapting did.
    """

    def __init__(
        self,
        scorer: Scorer,
        predictor: AbstractPredictor,
        unadapted: AbstractPredictor,
        counts: list[int],
        num_draws: int,
        fine_tuning: Tuned | None,
        controls: Controls | None,
    ) -> None:
        self._scorer, self._predictor, self._unadapted = scorer, predictor, unadapted
        self._counts, self._most = counts, max(counts, default=0)
        self._num_draws, self._fine_tuning, self._controls = num_draws, fine_tuning, controls
        self.diverged = 0

    def demos(self, name: str, records: list[Record]) -> list[list[Record]]:
        """The demonstrations of each draw."""
        orders = (self._scorer.order(name, draw) for draw in range(self._num_draws))
        return [[records[index] for index in order[: self._most]] for order in orders]

    def run(self, name: str, records: list[Record], wrong: list[list[Record]] | None) -> Errors:
        """Each record's errors are its means over the draws in which it was scored."""
        found: dict[str, dict[int, list[list[float]]]] = collections.defaultdict(dict)
        for draw, shown in enumerate(self.demos(name, records)):
            indices = self._scorer.order(name, draw)[self._most :]
            asked = [records[index] for index in indices]
            for key, rows in self._draw(shown, wrong[draw] if wrong else None, asked).items():
                for index, row in zip(indices, rows, strict=True):
                    found[key].setdefault(index, []).append(row)
        return {k: np.array([np.mean(r, 0) for r in rows.values()]) for k, rows in found.items()}

    def _draw(
        self, shown: list[Record], wrong: list[Record] | None, asked: list[Record]
    ) -> dict[str, list[list[float]]]:
        def score(predict: Predict) -> list[list[float]]:
            return self._errors(self._scorer.outputs(predict, asked), asked)

        errors = {f"{NO_DEMOS}/0": score(self._unadapted.predict)}
        if self._controls:
            errors |= self._of_controls(self._controls.from_past_actions(asked), 0, asked)
        for count in self._counts:
            with self._predictor.adapt(*joined(shown[:count])) as adapted:
                errors[f"{ADAPTED}/{count}"] = score(adapted.predict)
                self.diverged += bool(adapted.report.get("diverged"))
            if wrong:
                with self._predictor.adapt(*joined(wrong[:count])) as misled:
                    errors[f"{WRONG_DEMOS}/{count}"] = score(misled.predict)
            if self._fine_tuning:
                errors[f"{FINE_TUNED}/{count}"] = score(self._fine_tuning.fine_tune(shown[:count]))
            if self._controls:
                looked_up = self._controls.from_demonstrations(shown[:count], asked)
                errors |= self._of_controls(looked_up, count, asked)
        return errors

    def _of_controls(
        self, predictions: Predictions, count: int, asked: list[Record]
    ) -> dict[str, list[list[float]]]:
        try:
            return {f"{name}/{count}": self._errors(x, asked) for name, x in predictions.items()}
        except KeyError as error:
            if self._controls:
                reason = f"error_fn reads {error}, which only the model predicts"
                self._controls.leave_out([*MOTIONS, *LOOKUPS], reason)
            return {}

    def _errors(self, outputs: Iterable[Arrays], asked: list[Record]) -> list[list[float]]:
        error_fn = self._scorer.error_fn
        by_label = error_fn.by_label if isinstance(error_fn, SquaredError) else lambda *_: {}
        return [
            [float(error_fn(found, labels)), *by_label(found, labels).values()]
            for found, (_, labels) in zip(outputs, asked, strict=True)
        ]
