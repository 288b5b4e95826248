"""Folders of results: the settings that each is claimed for, and its runs' seeds and metrics."""

import collections
import dataclasses
import math
import os
import re
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensor2robot._internal import fs, run_folder
from tensor2robot._internal.settings import find_changes, flatten, format_changes, show
from tensor2robot._internal.text import Verbatim
from tensor2robot.config import read_bindings
from tensor2robot.errors import CheckpointError, ConfigError, did_you_mean

STEPS = "train_eval_model.max_train_steps"
SWEEP_FILE = "sweep.json"

_FORMAT_VERSION = 1
_HARMLESS = re.compile(
    r"(.*/)?train_eval_model\.(progress_bar|profile_steps|keep_checkpoint_max|save_\w+)"
)
_MAX_DEPTH = 6
_SHOWN_APART = ("train_eval_model.seed", "train_eval_model.model_dir", STEPS)


def claim(path: str, content: Mapping[str, Any], has_results: bool) -> None:
    """Writes down the `settings` that a folder is for, unless it has results of other ones.

    A run or a sweep resumes from what its folder holds, which is right only if they are the same.
    """
    stored = read_claim(path)
    if has_results and stored:
        changes = find_changes(_settings_of(content), _settings_of(stored), "was")
        if changes:
            raise ConfigError(
                f"{os.path.dirname(path)} holds a run with other settings:\n"
                f"{format_changes(changes)}\nChoose another --out, or delete that folder."
            )
    fs.write_json(path, content, _FORMAT_VERSION)


def claim_experiment(out: Path, name: str, seed: int) -> None:
    """Claims a folder for `t2r run`, with gin's present bindings."""
    import gin

    bindings = [line for line in gin.config_str(10**6).splitlines() if line[:1] not in ("", "#")]
    path = out / "settings.json"
    has_begun = path.exists() and any(child != path for child in out.iterdir())
    claim(str(path), {"settings": [f"experiment {name}", f"seed {seed}", *bindings]}, has_begun)


def read_claim(path: str) -> dict[str, Any]:
    """What `claim` wrote, or {}."""
    return fs.read_json(path, ConfigError, _FORMAT_VERSION) if fs.exists(path) else {}


def _settings_of(content: Mapping[str, Any]) -> dict[str, str]:
    """A sweep lists its settings by name. An experiment has its name, its seed and lines of gin."""
    settings = content.get("settings", {})
    if isinstance(settings, list):
        named = {name: value for name, _, value in (line.partition(" ") for line in settings[:2])}
        settings = named | format_bindings(read_bindings("\n".join(settings[2:]) + "\n"))
    return {name: Verbatim(text) for name, text in settings.items()}


def format_bindings(bindings: Mapping[str, Any]) -> dict[str, str]:
    """Gin's bindings as text, without those that change no result."""
    return {name: repr(value) for name, value in bindings.items() if not _HARMLESS.fullmatch(name)}


@dataclasses.dataclass(frozen=True)
class Result:
    """What one run found.

    Attributes:
      folder: Where it is.
      seed: None if it was not recorded.
      metrics: Empty if it has none yet.
      settings: As text, by name. None if there is no telling what they were.
    """

    folder: str
    seed: int | None = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    settings: dict[str, str] | None = None


def find_results(folders: Sequence[fs.PathLike]) -> list[Result]:
    """Every run in or under the folders, once each, in order."""
    found: dict[str, str] = {}
    for folder in map(fs.normalize, folders):
        if not (runs := list(_runs_in(folder, _MAX_DEPTH))):
            parent, name = os.path.split(folder)
            hint = "" if fs.exists(folder) else did_you_mean(name, fs.list_dir(parent))
            raise ConfigError(
                f"{folder}: expected a folder of `t2r sweep`, `t2r run` or training, found "
                f"{'none in it' if fs.is_dir(folder) else 'no folder'}.{hint}"
            )
        for run in runs:
            found.setdefault(run if fs.is_remote(run) else os.path.realpath(run), run)
    trained = {run: _Training(run) for run in found.values() if run_folder.is_training_folder(run)}
    # Gin's names are those that the user typed, but they say all only of a model that gin made.
    by_gin = all(run.is_from_gin for run in trained.values() if run.metrics)
    results = [
        trained[r].result(by_gin) if r in trained else _read_experiment(r) for r in found.values()
    ]
    _fill_defaults([r.settings for r in results if r.settings and r.folder not in trained])
    return results


def _runs_in(folder: str, depth: int) -> Iterator[str]:
    names = fs.list_dir(folder)
    if _is_experiment(folder) or run_folder.is_training_folder(folder):
        yield folder
    elif planned := read_claim(os.path.join(folder, SWEEP_FILE)).get("jobs"):
        yield from (os.path.join(folder, name) for name in planned)
    elif depth:
        for name in names:
            yield from _runs_in(os.path.join(folder, name), depth - 1)


def _is_experiment(folder: str) -> bool:
    """Other programs write files of those names too."""
    paths = (os.path.join(folder, name) for name in ("settings.json", "report.json"))
    return any(fs.exists(path) and b'"experiment' in fs.read_bytes(path) for path in paths)


def _read_experiment(folder: str) -> Result:
    path = os.path.join(folder, "report.json")
    if not fs.exists(path):
        return Result(folder)
    report = fs.read_json(path, ConfigError, _FORMAT_VERSION)
    try:
        means = {name: metric["mean"] for name, metric in report["metrics"].items()}
        metrics = {name: math.nan if mean is None else float(mean) for name, mean in means.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{path}: expected metrics that each have a mean, as `t2r run` writes them ({error!r})"
        ) from error
    if claimed := read_claim(os.path.join(folder, "settings.json")):
        settings = {name: str(text) for name, text in _settings_of(claimed).items()}
        settings.pop("seed", None)
    else:  # Only the report was copied, so nothing but its place says which runs are alike.
        settings = {"experiment": str(report["experiment"]), "folder": os.path.dirname(folder)}
    return Result(folder, report.get("seed"), metrics, settings)


def _fill_defaults(experiments: list[dict[str, str]]) -> None:
    """An experiment records only what was bound, so a name that one run lacks had its default."""
    bound: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for settings in experiments:
        bound[settings["experiment"]] |= dict.fromkeys(settings, "default")
    for settings in experiments:
        settings |= bound[settings["experiment"]] | settings


def _read_config(folder: str, step: int) -> dict[str, Any]:
    """The gin bindings that trained a run up to a step, or {}."""
    path = run_folder.find_config(folder, step)
    try:
        return read_bindings(fs.read_text(path, CheckpointError)) if path else {}
    except (SyntaxError, tokenize.TokenError) as error:
        raise CheckpointError(f"{path} is not valid gin ({error}). Mend or delete it.") from error


class _Training:
    def __init__(self, folder: str) -> None:
        self._folder, self._record = folder, run_folder.read_record(folder)
        evaluated = run_folder.evaluated_steps(folder)
        self._step = max((steps[-1] for steps in evaluated.values()), default=0)
        self.metrics = {
            key if name == run_folder.DEFAULT_EVAL_NAME else f"{name}/{key}": value
            for name in evaluated
            for key, value in (run_folder.read_metrics(folder, name, self._step) or {}).items()
        }
        self._bindings = _read_config(folder, self._step)
        self.is_from_gin = self._bindings.get("train_eval_model.t2r_model") is not None

    def result(self, by_gin: bool) -> Result:
        record = self._record
        described = flatten(record["settings"]) if "settings" in record else {}
        seed = described.pop("seed", self._bindings.get("train_eval_model.seed"))
        if by_gin or (self.is_from_gin and not described):
            settings = format_bindings(
                {k: v for k, v in self._bindings.items() if k not in _SHOWN_APART}
            )
        elif described:
            settings = {k: show(v) for k, v in described.items() if ".named_layers." not in k}
        else:
            return Result(self._folder, seed, self.metrics)
        # Seeds that a hook stopped early belong together. A run that is still going does not.
        has_ended = record.get("finished_at") == self._step
        steps = max(self._step, record.get("max_train_steps", 0) if has_ended else 0)
        # A path inside the run's own folder differs from seed to seed, and means the same.
        own = self._bindings.get("train_eval_model.model_dir") or self._folder
        settings = {name: text.replace(f"'{own}/", "'RUN/") for name, text in settings.items()}
        return Result(self._folder, seed, self.metrics, settings | {"steps": str(steps)})
