"""Hooks that keep exports of a run's latest and best checkpoints in `<model_dir>/export/<name>`."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin

from tensor2robot._internal import fs, run_folder
from tensor2robot.checkpoints import Checkpoint, list_checkpoints, save_model
from tensor2robot.checkpoints.files import remove_files
from tensor2robot.errors import ConfigError, ExportError, did_you_mean
from tensor2robot.export import export_model
from tensor2robot.export.formats import check_format
from tensor2robot.export.versions import list_versions, prune_versions
from tensor2robot.predictors import describe_export
from tensor2robot.training.hooks import Hook
from tensor2robot.training.job import Metrics
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run

_log = logging.getLogger("tensor2robot")
_FORMAT_VERSION = 1

# Takes the best metrics so far (None at first) and the present ones; says if those are better.
CompareFn = Callable[[Mapping[str, float] | None, Mapping[str, float]], bool]


class ExportFolder:
    """A folder of versions that a run adds to."""

    def __init__(
        self, path: str, keep: int | None, format: str, batch_sizes: Sequence[int] = (1,)
    ) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ConfigError(f"Exports to keep in {path}: expected None or above 0, found {keep}")
        check_format(format, path)
        self.path, self._keep, self._format, self._batch_sizes = path, keep, format, batch_sizes
        self._newest: dict[str, int | None] = {}  # Its step, which is slow to read, by its path.

    def ends_with(self, checkpoint: Checkpoint) -> bool:
        """Whether the newest version is of this step, as after a restart."""
        versions = list_versions(self.path)
        if versions and versions[-1] not in self._newest:
            self._newest = {versions[-1]: (describe_export(versions[-1]) or {}).get("global_step")}
        return bool(versions) and self._newest[versions[-1]] == checkpoint.step

    def add(self, run: Run, checkpoint: Checkpoint) -> None:
        """Exports a checkpoint, with averaged weights if it has them."""
        with run.weights_of(checkpoint) as model:
            version = export_model(
                model,
                None,
                self.path,
                self._format,
                global_step=checkpoint.step,
                warmup_batch_sizes=self._batch_sizes,
            )
        self._newest = {version: checkpoint.step}
        _log.info("Exported step %d to %s", checkpoint.step, version)

    def prune(self) -> None:
        with writing(self.path):
            prune_versions(self.path, self._keep)


@gin.configurable
class LatestExporter(Hook):
    """Exports every checkpoint but the untrained one, and keeps the newest few.

    Args:
      name: Its folder under `<model_dir>/export`.
      exports_to_keep: None keeps all.
      format: As `export_model` takes.
    """

    def __init__(
        self, name: str = "latest", exports_to_keep: int | None = 5, format: str = "savedmodel"
    ) -> None:
        self._name, self._keep, self._format = name, exports_to_keep, format

    def begin(self, run: Run) -> None:
        path = os.path.join(run.model_dir, "export", self._name)
        self._folder = ExportFolder(path, self._keep, self._format)

    def after_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        is_wanted = checkpoint.step > 0 or run.job.max_train_steps == 0
        if is_wanted and not self._folder.ends_with(checkpoint):
            self._folder.add(run, checkpoint)
            self._folder.prune()


def _comparison(result_key: str, sign: int) -> CompareFn:
    def is_better(best: Mapping[str, float] | None, current: Mapping[str, float]) -> bool:
        if result_key not in current:
            raise ConfigError(
                f"The best exporter's result_key: expected one of {list(current)}, found "
                f"{result_key!r}.{did_you_mean(result_key, current)}"
            )
        record, value = (best or {}).get(result_key, math.nan), current[result_key]
        return math.isfinite(value) and (math.isnan(record) or sign * value > sign * record)

    return is_better


@gin.configurable
def create_valid_result_smaller(result_key: str = "loss") -> CompareFn:
    """Returns a `compare_fn` for which a smaller, finite value of `result_key` is better."""
    return _comparison(result_key, -1)


@gin.configurable
def create_valid_result_larger(result_key: str = "loss") -> CompareFn:
    """Returns a `compare_fn` for which a larger, finite value of `result_key` is better."""
    return _comparison(result_key, +1)


@gin.configurable
class BestExporter(Hook):
    """Exports each evaluated checkpoint that beats all before it, across restarts too.

    It keeps the best weights in `<model_dir>/checkpoint_<name>`, and after a restart it scores them
    again, since the evaluation's data or settings may have changed.

    Args:
      name: Its folder under `<model_dir>/export`. The newest version there is the best.
      compare_fn: Such as `create_valid_result_larger("success")`, or a function of no arguments
        that returns one. None: the smallest loss.
      valid_eval_name: The evaluation set to judge by. Needed only if there are several.
      exports_to_keep: None keeps all.
      format: As `export_model` takes.

    Raises:
      ConfigError: If `compare_fn` is not a function.
    """

    def __init__(
        self,
        name: str = "best",
        compare_fn: Callable[..., Any] | None = None,
        valid_eval_name: str | None = None,
        exports_to_keep: int | None = 5,
        format: str = "savedmodel",
    ) -> None:
        self._name, self._keep, self._format = name, exports_to_keep, format
        compare_fn = compare_fn or create_valid_result_smaller
        if not callable(compare_fn):
            raise ConfigError(
                "The best exporter's compare_fn: expected the likes of "
                f"create_valid_result_larger('success'), found {compare_fn!r}"
            )
        parameters = inspect.signature(compare_fn).parameters.values()
        is_factory = all(parameter.default is not parameter.empty for parameter in parameters)
        self._is_better: CompareFn = compare_fn() if is_factory else compare_fn
        self._eval_name = valid_eval_name

    def begin(self, run: Run) -> None:
        path = os.path.join(run.model_dir, "export", self._name)
        self._folder, self._record = ExportFolder(path, self._keep, self._format), f"{path}.json"
        self._weights_dir = os.path.join(run.model_dir, f"checkpoint_{self._name}")
        self._best: Mapping[str, float] | None = None
        self._scored_before = run_folder.evaluated_steps(run.model_dir)
        names, name = list(run.job.eval_generators), self._eval_name
        if not names:
            _log.warning("This job evaluates nothing, so it adds nothing to %s", path)
        elif name not in names and (name is not None or len(names) > 1):
            raise ConfigError(
                f"The best exporter's valid_eval_name: expected one of {names}, found {name!r}."
                + did_you_mean(name or "", names)
            )

    def after_evaluation(self, run: Run, checkpoint: Checkpoint, metrics: Metrics) -> None:
        name = self._eval_name or next(iter(metrics))
        if self._best is None and fs.exists(self._record) and list_versions(self._folder.path):
            self._best = self._score_again(run, name, checkpoint)
        if self._is_better(self._best, metrics[name]):
            self._best = metrics[name]
            self._folder.add(run, checkpoint)
            self._keep_weights(run, checkpoint, name)
            self._folder.prune()

    def _keep_weights(self, run: Run, checkpoint: Checkpoint, name: str) -> None:
        with writing(self._record), run.weights_of(checkpoint) as model:
            kept = save_model(model, self._weights_dir, checkpoint.step)
            fs.write_json(self._record, {"step": kept.step, "set": name}, _FORMAT_VERSION)
            for other in set(list_checkpoints(self._weights_dir)) - {kept}:
                remove_files(other.path)

    def _score_again(self, run: Run, name: str, now: Checkpoint) -> Mapping[str, float] | None:
        """The metrics that the best export has today, or None if there is no telling."""
        step = fs.read_json(self._record, ExportError, _FORMAT_VERSION)["step"]
        if step == now.step:
            return run.metrics[name]
        checkpoints = list_checkpoints(run.model_dir)
        for kept in [*list_checkpoints(self._weights_dir), *checkpoints]:
            if kept.step == step:
                return run._score(name, kept)
        # The first release kept no weights. Its score holds if another checkpoint's still does.
        for other in [c for c in checkpoints if c.step in self._scored_before.get(name, ())][:1]:
            then = run_folder.read_metrics(run.model_dir, name, other.step) or {}
            if run_folder.same_metrics(then, run._score(name, other)):
                return run_folder.read_metrics(run.model_dir, name, step)
        _log.warning(
            f"Step {step} in {self._folder.path} may have been chosen on other data, and its "
            "checkpoint is gone. The choice of the best starts anew."
        )
        return None


@gin.configurable(denylist=["t2r_model"])
def create_default_exporters(
    t2r_model: Any,
    compare_fn: Callable[..., Any] | None = None,
    exports_to_keep: int | None = 5,
    valid_eval_name: str | None = None,
    format: str = "savedmodel",
) -> list[Hook]:
    """Returns exporters that fill `export/best` and `export/latest`: a `create_exporters_fn`.

    Args:
      t2r_model: The trainer passes it.
      compare_fn: As `BestExporter` takes.
      exports_to_keep: In each folder. None keeps all.
      valid_eval_name: The evaluation set to judge by. Needed only if there are several.
      format: As `export_model` takes.
    """
    return [
        BestExporter("best", compare_fn, valid_eval_name, exports_to_keep, format),
        LatestExporter("latest", exports_to_keep, format),
    ]
