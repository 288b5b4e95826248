"""What `train_eval_model` was asked to do, and what came of it."""

import dataclasses
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot._internal.run_folder import DEFAULT_EVAL_NAME
from tensor2robot.data import MultiEvalRecordInputGenerator
from tensor2robot.errors import ConfigError, MissingExtraError, did_you_mean
from tensor2robot.models import AbstractT2RModel

Metrics = dict[str, dict[str, float]]  # By evaluation set, then by metric.

_LEAST_COUNTS = {
    "max_train_steps": 0,
    "eval_steps": 1,
    "eval_every_steps": 1,
    "save_checkpoints_steps": 1,
    "keep_checkpoint_max": 1,
    "save_summary_steps": 1,
    "steps_per_call": 1,
    "seed": 0,
}
_DURATIONS = ("eval_throttle_secs", "eval_timeout_secs", "save_checkpoints_secs")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "engine": ("default", "estimator"),
    "jit_compile": (None, True, False),
    "mixed_precision": (None, "mixed_bfloat16"),
}


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """The arguments of `train_eval_model`, checked. Their meanings and defaults are there."""

    t2r_model: AbstractT2RModel
    model_dir: str
    input_generator_train: Any
    input_generator_eval: Any
    max_train_steps: int
    eval_steps: int | None
    eval_throttle_secs: float | None
    eval_every_steps: int | None
    use_continuous_eval: bool
    eval_timeout_secs: float | None
    create_exporters_fn: Callable[..., Sequence[Any]] | None
    train_hook_builders: Sequence[Any] | None
    chief_train_hook_builders: Sequence[Any] | None
    eval_hook_builders: Sequence[Any] | None
    save_checkpoints_steps: int | None
    save_checkpoints_secs: float | None
    keep_checkpoint_max: int | None
    save_summary_steps: int | None
    model_summaries: bool
    progress_bar: bool
    seed: int | None
    engine: str
    strategy: Any
    jit_compile: bool | None
    steps_per_call: int | None
    mixed_precision: str | None
    run_config: Any
    profile_steps: Sequence[int] | None

    def __post_init__(self) -> None:
        if not isinstance(self.t2r_model, AbstractT2RModel):
            hint = _gin_hint("train_eval_model.t2r_model", "MyModel")
            raise _argument_error("t2r_model", "a model", self.t2r_model, hint)
        self._check_generators()
        if not self.model_dir:
            raise _argument_error("model_dir", "the folder whose checkpoints to evaluate", None)
        if fs.exists(self.model_dir) and not fs.is_dir(self.model_dir):
            raise _argument_error("model_dir", "a folder and not a file", self.model_dir)
        self._check_functions()
        if self.engine == "estimator":
            require_estimator()
        for name, least in _LEAST_COUNTS.items():
            value = getattr(self, name)
            if value is None and name != "max_train_steps":
                continue
            # 1e5 is how people write a step count, and it is a float.
            if (
                not isinstance(value, numbers.Real)
                or not float(value).is_integer()
                or value < least
            ):
                raise _argument_error(name, f"a whole number of {least} or more", value)
            object.__setattr__(self, name, int(value))  # type: ignore[call-overload]
        if self.seed is not None and self.seed >= 2**32:
            raise _argument_error("seed", "a number below 2**32", self.seed)
        for name in _DURATIONS:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise _argument_error(name, "a number of seconds or None", value)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                hint = did_you_mean(str(value), map(str, choices))
                raise _argument_error(name, f"one of {list(choices)}", value, hint)
        match self.profile_steps:
            case None:
                pass
            case [int(first), int(last)] if 0 <= first < last:
                pass
            case steps:
                raise _argument_error(
                    "profile_steps", "a first and a later step, such as (10, 20)", steps
                )

    def _check_functions(self) -> None:
        if not _takes_a_model(create := self.create_exporters_fn) and callable(create):
            expected = "a function of the model, such as @create_default_exporters, or exporters"
            raise _argument_error("create_exporters_fn", expected, create)
        if (start := self.t2r_model.init_from_checkpoint_fn) and not callable(start):
            raise ConfigError(
                f"init_from_checkpoint_fn: expected a function of the model, found {start!r}. Use "
                "@default_init_from_checkpoint_fn, and set that function's checkpoint."
            )

    def _check_generators(self) -> None:
        generators = {f"input_generator_eval[{k!r}]": g for k, g in self.eval_generators.items()}
        if self.input_generator_train is not None:
            generators["input_generator_train"] = self.input_generator_train
        if not generators:
            raise ConfigError(
                "train_eval_model has no data: set input_generator_train, input_generator_eval, "
                "or both"
            )
        for name, generator in generators.items():
            check_generator(f"train_eval_model.{name}", generator)
        if len({str(name).lower() for name in self.eval_generators}) < len(self.eval_generators):
            found = list(self.eval_generators)  # Their folders would be one on macOS and Windows.
            raise _argument_error(
                "input_generator_eval", "names that differ in more than case", found
            )
        for name in self.eval_generators:
            if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]+", name):
                raise _argument_error(
                    "input_generator_eval", "names that can be in a folder's name", name
                )

    @functools.cached_property
    def eval_generators(self) -> dict[str, Any]:
        """The evaluation sets by name. A lone one is called "eval"."""
        given = self.input_generator_eval
        if given is None:
            return {}
        if isinstance(given, MultiEvalRecordInputGenerator):
            given = given.by_name()
        return dict(given) if isinstance(given, Mapping) else {DEFAULT_EVAL_NAME: given}


def _takes_a_model(function: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(None)
    except TypeError:
        return False
    return not (isinstance(function, type) and hasattr(function, "after_checkpoint"))


def check_generator(where: str, generator: Any) -> None:
    """Raises unless an argument is an instance of an input generator."""
    if isinstance(generator, type) or not hasattr(generator, "create_dataset_input_fn"):
        hint = _gin_hint(where.split("[")[0], "DefaultRecordInputGenerator")
        raise ConfigError(f"{where}: expected an input generator, found {generator!r}.{hint}")


def _gin_hint(parameter: str, example: str) -> str:
    return f" In gin, write {parameter} = @{example}(), with the parentheses."


def _argument_error(argument: str, expected: str, found: Any, hint: str = "") -> ConfigError:
    return ConfigError(f"train_eval_model.{argument}: expected {expected}, found {found!r}.{hint}")


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """What `train_eval_model` returns.

    Attributes:
      model_dir: Where the run is kept.
      step: The step of its last checkpoint.
      metrics: The last evaluation, as `metrics[set's name][metric]`. A lone set is "eval".
    """

    model_dir: str
    step: int
    metrics: Metrics


def require_estimator() -> None:
    """Raises unless this TensorFlow still has Estimator."""
    if not tf.__version__.startswith("2.15."):
        raise MissingExtraError(
            f'engine="estimator" needs TensorFlow 2.15, found {tf.__version__}: Estimator was '
            "removed in 2.16. In the Tensor2Robot checkout, with Python 3.10 or 3.11 and an "
            'environment of its own, run: pip install ".[estimator]"'
        )
