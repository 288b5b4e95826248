"""Hooks that export a run's latest and best checkpoints, or export by the clock for robots."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import Checkpoint, list_checkpoints, save_model
from tensor2robot.checkpoints.files import remove_files
from tensor2robot.errors import ConfigError, ExportError, did_you_mean
from tensor2robot.export import export_model
from tensor2robot.export.formats import check_format
from tensor2robot.export.versions import list_versions, prune_versions, write_version
from tensor2robot.predictors import describe_export
from tensor2robot.training.hooks import Every, Hook, HookBuilder
from tensor2robot.training.job import Metrics
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run

_log = logging.getLogger(__name__)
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
        for kept in [*list_checkpoints(self._weights_dir), *list_checkpoints(run.model_dir)]:
            if kept.step == step:
                return run.evaluator.score(name, kept)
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
    """A `create_exporters_fn` of a `BestExporter` and a `LatestExporter`, with their arguments."""
    return [
        BestExporter("best", compare_fn, valid_eval_name, exports_to_keep, format),
        LatestExporter("latest", exports_to_keep, format),
    ]


class _PeriodicExport(Hook):
    def __init__(self, folder: ExportFolder, lagged: ExportFolder | None, secs: float) -> None:
        self._folder, self._lagged, self._every = folder, lagged, Every(None, secs)
        self._is_due = True

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        if self._every.is_due(step):
            self._is_due = True
            run.request_checkpoint()

    def after_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        if self._is_due or not run.is_training:
            self._export(run, checkpoint)

    def end(self, run: Run) -> None:
        if run.checkpoint is not None:
            self._export(run, run.checkpoint)

    def _export(self, run: Run, checkpoint: Checkpoint) -> None:
        is_new = not self._folder.ends_with(checkpoint)
        if is_new:
            self._folder.add(run, checkpoint)
        if self._lagged is not None and (is_new or not list_versions(self._lagged.path)):
            source = list_versions(self._folder.path)[-2:][0]
            with writing(self._lagged.path):
                write_version(self._lagged.path, lambda target: fs.copy(source, target))
            self._lagged.prune()
        self._folder.prune()
        self._is_due = False
        self._every.restart()


@gin.configurable
class AsyncExportHookBuilder(HookBuilder):
    """Exports at the start, after every `save_secs` of training, and at the end.

    The exports are apart from evaluation. Training waits while one is written.

    Args:
      export_dir: The folder of versions.
      save_secs: Seconds between exports. Each takes a checkpoint too.
      num_versions: How many to keep. None keeps all.
      format: As `export_model` takes.
      batch_sizes_for_export: The sizes of TensorFlow Serving's warm-up requests.
    """

    def __init__(
        self,
        export_dir: PathLike,
        save_secs: float = 90,
        num_versions: int | None = 3,
        format: str = "savedmodel",
        batch_sizes_for_export: Sequence[int] = (1,),
    ) -> None:
        path = fs.normalize(export_dir)
        self._folder = ExportFolder(path, num_versions, format, batch_sizes_for_export)
        self._lagged: ExportFolder | None = None
        self._secs = save_secs

    def create_hooks(self, t2r_model: Any, run: Run) -> list[Hook]:
        return [_PeriodicExport(self._folder, self._lagged, self._secs)] if run.is_chief else []


@gin.configurable
class TD3Hooks(AsyncExportHookBuilder):
    """Also keeps `lagged_export_dir` one export behind, for a target network.

    Until there are two exports, both folders have the first.
    """

    def __init__(
        self,
        export_dir: PathLike,
        lagged_export_dir: PathLike,
        batch_sizes_for_export: Sequence[int] = (1,),
        save_secs: float = 90,
        num_versions: int | None = 3,
        format: str = "savedmodel",
    ) -> None:
        super().__init__(export_dir, save_secs, num_versions, format, batch_sizes_for_export)
        self._lagged = ExportFolder(fs.normalize(lagged_export_dir), num_versions, format)
        if os.path.abspath(self._folder.path) == os.path.abspath(self._lagged.path):
            raise ConfigError(f"TD3Hooks: expected two folders, found {export_dir} for both")
