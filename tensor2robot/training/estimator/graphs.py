"""A model in an Estimator's graph, with its variables under both engines' checkpoint keys."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.checkpoints import files, find_checkpoint, model_state
from tensor2robot.checkpoints.files import Contents
from tensor2robot.errors import ConfigError
from tensor2robot.models import AbstractT2RModel
from tensor2robot.models.abstract_model import list_models
from tensor2robot.models.weights import parts

Variables = Mapping[str, tf.Variable]


@contextlib.contextmanager
def built_in_graph(model: AbstractT2RModel) -> Iterator[None]:
    """Inside, the model has variables of the default graph. Afterwards it works eagerly again."""
    # `create_network` may also keep layers in attributes, which building again overwrites.
    held = [
        (owner, name, value)
        for owner in list_models(model)
        for name, value in vars(owner).items()
        if any(parts(value, name))
    ]
    try:
        with compat.swapped(held):
            _build(model)
            yield
    finally:
        compat.restore_eager_layer_classes()


def _build(model: AbstractT2RModel) -> None:
    try:
        model.build()
    except RuntimeError as error:
        if "EagerTensor" not in str(error) and "only supported inside of tf.func" not in str(error):
            raise
        raise ConfigError(
            f"{type(model).__name__} holds a layer, a variable or a tensor that was made outside "
            "create_network. An Estimator builds a new graph for each call: make layers and "
            "variables there, and keep constants as NumPy arrays."
        ) from error


@dataclasses.dataclass(frozen=True)
class GraphState:
    """What a checkpoint sets in a graph. Only a training graph has the parts after `step`."""

    variables: Variables
    step: tf.Variable
    averages: Variables = dataclasses.field(default_factory=dict)
    slots: Variables = dataclasses.field(default_factory=dict)
    iterations: tf.Variable | None = None
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: AbstractT2RModel) -> "GraphState":
        variables = {path: compat.without_autocast(v) for path, v in model.named_variables.items()}
        return cls(variables, tf.compat.v1.train.get_global_step())

    def read(self, session: Any) -> Contents:
        """The present values, for a checkpoint."""
        parts = [self.step, dict(self.variables), dict(self.averages), dict(self.slots)]
        step, variables, averages, slots = session.run(parts)
        return Contents(int(step), variables, averages, slots, self.metadata)

    def by_key(self) -> dict[str, tf.Variable]:
        return {
            **self.variables,
            **{files.AVERAGE_PREFIX + path: v for path, v in self.averages.items()},
            **{files.OPTIMIZER_PREFIX + name: v for name, v in self.slots.items()},
            files.STEP_KEY: self.step,
        }

    def values_from(self, contents: Contents) -> list[tuple[tf.Variable, Any]]:
        """Pairs variables with their values. Outside training those are the moving averages."""
        weights = contents.weights(averaged=not self.metadata)
        pairs = [(variable, weights[path]) for path, variable in self.variables.items()]
        pairs += [(v, contents.averages.get(p, weights[p])) for p, v in self.averages.items()]
        pairs.append((self.step, contents.step))
        if not self.metadata:
            return pairs
        if model_state.optimizer_fits(self.slots, self.metadata["trainable"], contents):
            return pairs + [(slot, contents.optimizer[name]) for name, slot in self.slots.items()]
        if self.iterations is not None:
            pairs.append((self.iterations, contents.step))
        return pairs


class _Saver(tf.compat.v1.train.Saver):
    """Saves as any Saver does, and restores a checkpoint from either engine."""

    def __init__(self, model: AbstractT2RModel, state: GraphState, config: Any) -> None:
        self._model, self._state = model, state
        by_key = state.by_key()
        self._loaders = {}
        for variable in [*by_key.values(), state.iterations]:
            if variable is not None:
                value = tf.compat.v1.placeholder(variable.dtype, variable.shape)
                self._loaders[variable.ref()] = value, variable.assign(value, read_value=False)
        if state.metadata:
            text = files.encode_metadata(state.metadata)
            by_key[files.METADATA_KEY] = tf.Variable(text, trainable=False)
        self._initializer = tf.compat.v1.global_variables_initializer()
        super().__init__(
            by_key,
            sharded=True,
            max_to_keep=config.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=config.keep_checkpoint_every_n_hours,
            save_relative_paths=True,
        )

    def restore(self, sess: Any, save_path: str | bytes) -> None:
        checkpoint = find_checkpoint(tf.compat.as_str(save_path))
        contents = files.read_checkpoint(checkpoint)
        with compat.outside_graph():
            contents = model_state.check_model(self._model, contents, checkpoint)
        sess.run(self._initializer)
        self.load(sess, contents)

    def load(self, session: Any, contents: Contents) -> None:
        pairs = [(self._loaders[v.ref()], value) for v, value in self._state.values_from(contents)]
        feeds = {placeholder: value for (placeholder, _), value in pairs}
        session.run([assign for (_, assign), _ in pairs], feeds)


def create_scaffold(
    model: AbstractT2RModel,
    state: GraphState,
    config: Any,
    warm_start: Callable[[Any], Any] | None = None,
) -> Any:
    """With no checkpoint to restore, the graph starts from the model's eager weights."""
    saver = _Saver(model, state, config)

    def init_fn(_: Any, session: Any) -> None:
        with compat.outside_graph():
            if warm_start is not None:
                warm_start(model)
            values = model_state.read_values(model.named_variables)
            contents = Contents(0, {path: value.numpy() for path, value in values.items()})
        saver.load(session, contents)

    return tf.compat.v1.train.Scaffold(saver=saver, init_fn=init_fn)
