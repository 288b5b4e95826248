"""Estimators, their configs and their input functions."""

import atexit
import contextlib
import os
from collections.abc import Callable
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot._internal import compat, fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import latest_checkpoint, model_state
from tensor2robot.checkpoints.files import read_checkpoint
from tensor2robot.errors import ConfigError
from tensor2robot.models import AbstractT2RModel
from tensor2robot.training import meaning
from tensor2robot.training.estimator.model_fn import create_model_fn
from tensor2robot.training.inputs import explain_input_errors
from tensor2robot.training.job import require_estimator
from tensor2robot.training.run import SEED

InputFn = Callable[..., tf.data.Dataset]


def wrap_generator(model: AbstractT2RModel, generator: Any) -> InputFn:
    """An `input_fn` for a generator and a preprocessor that are ready."""

    def input_fn(mode: str, params: Any, config: Any) -> tf.data.Dataset:
        request = {"seed": SEED, **params}
        if mode == "train":
            newest = latest_checkpoint(config.model_dir)
            request["seed"] = config.tf_random_seed or 0
            request["start_step"] = newest.step if newest else 0
        if "context" in params:  # Each host of a TPU calls this, and must draw other batches.
            request["seed"] += params["context"].current_input_fn_deployment()[1] << 32
            request["drop_remainder"] = mode != "infer"
        meaning.connect(model, generator, mode)
        with explain_input_errors(generator):
            return generator.create_dataset_input_fn(mode)(request)

    return input_fn


def restore_preprocessor(model: AbstractT2RModel, model_dir: str) -> None:
    """Gives a model what a folder's newest checkpoint knows of the training data."""
    if newest := latest_checkpoint(model_dir):
        contents = read_checkpoint(newest)
        model_state.restore_description(model, contents)
        if model.preprocessor.needs_fit:
            model_state.restore_preprocessor(model, contents)


def create_input_fn(t2r_model: AbstractT2RModel, input_generator: Any) -> InputFn:
    """Returns an `input_fn` of preprocessed batches, for `train`, `evaluate` and `predict` alike.

    `params["batch_size"]`, which a TPUEstimator sets, overrides the generator's. In training it
    fits the preprocessor if that is needed, draws by the config's `tf_random_seed`, and goes on
    from the batch after the newest checkpoint's.
    """
    require_estimator()
    prepared = wrap_generator(t2r_model, input_generator)

    def input_fn(mode: str, params: Any, config: Any) -> tf.data.Dataset:
        is_training = mode == "train"
        with compat.outside_graph(), explain_input_errors(input_generator):
            restore_preprocessor(t2r_model, config.model_dir)
            meaning.connect(t2r_model, input_generator, mode)
            if is_training:
                fs.make_dirs(config.model_dir)
            input_generator.prepare(config.model_dir, is_training and config.is_chief)
            if is_training:
                seed = config.tf_random_seed or 0
                meaning.learn_from_data(t2r_model, input_generator, meaning.MAX_OTHER_BATCHES, seed)
            else:
                meaning.check_description(t2r_model, input_generator, "The input generator")
        return prepared(mode, params, config)

    return input_fn


def _configurable(path: str) -> Callable[..., Any]:
    """A TensorFlow class under its own name in gin, on any TensorFlow."""
    module, _, name = path.rpartition(".")

    def create(**kwargs: Any) -> Any:
        require_estimator()
        estimator = tf.compat.v1.estimator
        with compat.silence_deprecations():
            return getattr(estimator.tpu if module.endswith("tpu") else estimator, name)(**kwargs)

    return gin.external_configurable(create, name, module)


_run_config = _configurable("tf.estimator.RunConfig")
_tpu_run_config = _configurable("tf.estimator.tpu.RunConfig")
_tpu_config = _configurable("tf.estimator.tpu.TPUConfig")


_LINKS = contextlib.ExitStack()  # Users keep their Estimators for as long as they like.
atexit.register(_LINKS.close)


def is_tpu_config(config: Any) -> bool:
    return isinstance(config, tf.compat.v1.estimator.tpu.RunConfig)


def check_config(config: Any, model_dir: PathLike | None, tpu: bool) -> Any:
    """`config`, or else the one that gin describes, with `model_dir` in it."""
    if config is None:
        config = _tpu_run_config(tpu_config=_tpu_config()) if tpu else _run_config()
    if not (is_tpu_config(config) if tpu else isinstance(config, tf.estimator.RunConfig)):
        expected = "tf.compat.v1.estimator.tpu.RunConfig" if tpu else "tf.estimator.RunConfig"
        raise ConfigError(f"run_config: expected an instance of {expected}, found {config!r}")
    if (model_dir := model_dir or config.model_dir) is None:
        return config
    if config.model_dir and _spelling(config.model_dir) != _spelling(model_dir):
        raise ConfigError(
            f"model_dir is {model_dir}, but the RunConfig has {config.model_dir}. Leave it out of "
            "the RunConfig."
        )
    # An Estimator looks for checkpoints by pattern, so in `lr[0.1]` it would start over.
    return config.replace(model_dir=_LINKS.enter_context(fs.without_wildcards(model_dir)))


def _spelling(path: PathLike) -> str:
    return os.path.normpath(fs.normalize(path))


def tpu_estimator(model_fn: Any, config: Any, use_tpu: bool | None = None, **kwargs: Any) -> Any:
    """A TPUEstimator that leaves evaluation, which may end on a short batch, to the host."""
    options = {"eval_on_tpu": False, "export_to_tpu": False, "params": {}, **kwargs}
    use_tpu = bool(config.master) if use_tpu is None else use_tpu
    return tf.compat.v1.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=use_tpu, **options
    )


def _prepare_model_fn(
    model: AbstractT2RModel, config: Any, jit_compile: bool
) -> Callable[..., Any]:
    if config.tf_random_seed is not None:
        keras.utils.set_random_seed(config.tf_random_seed)
    if config.model_dir:
        if os.path.islink(config.model_dir):  # Nothing makes a folder through a link to it.
            fs.make_dirs(os.path.realpath(config.model_dir))
        restore_preprocessor(model, config.model_dir)
    return create_model_fn(model, jit_compile)


@gin.configurable
def create_estimator(
    t2r_model: AbstractT2RModel,
    model_dir: PathLike | None = None,
    run_config: Any = None,
    jit_compile: bool = False,
    **kwargs: Any,
) -> Any:
    """Returns a `tf.estimator.Estimator` for a model.

    Args:
      t2r_model: The model.
      model_dir: The run's folder. None: the config's, or else a temporary one.
      run_config: None: as gin's `tf.estimator.RunConfig` bindings say. Its `tf_random_seed` decides
        the weights of a model not yet built.
      jit_compile: As `create_model_fn` takes.
      **kwargs: For the Estimator.
    """
    require_estimator()
    config = check_config(run_config, model_dir, tpu=False)
    model_fn = _prepare_model_fn(t2r_model, config, jit_compile)
    return tf.estimator.Estimator(model_fn, config=config, **{"params": {}, **kwargs})


@gin.configurable
def create_tpu_estimator(
    t2r_model: AbstractT2RModel,
    model_dir: PathLike | None = None,
    run_config: Any = None,
    train_batch_size: int = 32,
    use_tpu: bool | None = None,
    jit_compile: bool = False,
    **kwargs: Any,
) -> Any:
    """Returns a `TPUEstimator` for a model. For bfloat16, pass a `TPUT2RModelWrapper`.

    Args:
      t2r_model: The model.
      model_dir: As `create_estimator` takes.
      run_config: A `tf.compat.v1.estimator.tpu.RunConfig`. None: as gin's bindings say.
      train_batch_size: Over all cores. It overrides the input generator's.
      use_tpu: None: if the config names a master or a cluster.
      jit_compile: Whether to compile with XLA even without a TPU.
      **kwargs: For the TPUEstimator. `eval_on_tpu` and `export_to_tpu` are False unless given.
    """
    require_estimator()
    config = check_config(run_config, model_dir, tpu=True)
    model_fn = _prepare_model_fn(t2r_model, config, jit_compile)
    return tpu_estimator(model_fn, config, use_tpu, train_batch_size=train_batch_size, **kwargs)
