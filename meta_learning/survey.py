"""What learners need to know about a base model, found by running it once."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError, T2RError, did_you_mean
from tensor2robot.layers import PretrainedEncoder
from tensor2robot.models import Outputs, PureModel, compilation
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.specs.structure import map_with_paths

# The `params` that a base model sees.
INNER = {"maml_inner_loop": True, "use_summaries": False, "is_inner_loop": True}
ADAPTED = {**INNER, "is_inner_loop": False}
OUTER_LOSS = {"use_summaries": False, "is_outer_loss": True}
_UNSEEDED = ("Random", "TruncatedNormal", "Multinomial", "Rng")

Scope = str | Sequence[str] | None


@dataclasses.dataclass
class Survey:
    """A base model's parts.

    Attributes:
      layers: By path, in the order in which a forward pass enters them.
      weights: The variables that a forward pass reads, in training or when predicting, by path. A
        learned loss's are not here, nor a pretrained encoder's frozen ones.
      fixed: Those that it reads whatever stands in for them, as a `tf.function` does.
      specs: Of `outputs/<k>` and `labels/<k>`, with None for the sample and time axes.
      output_paths: The outputs in the model's own containers, with each tensor's path in its place.
      input_shapes: For each layer whose input has a row of a fixed shape for each sample, that
        shape.
      labels_of_head: The model's attribute of that name: the labels that its last Dense layer
        outputs, end to end. None: it does not say.
      has_random_loss: See the function of that name. Only a learner that descends the loss sets it.
    """

    layers: dict[str, Any]
    weights: dict[str, Any]
    fixed: set[str]
    specs: dict[str, tf.TensorSpec]
    output_paths: dict[str, Any]
    input_shapes: dict[str, list[int]]
    labels_of_head: list[str] | None = None
    has_random_loss: bool = False

    @property
    def row_shapes(self) -> dict[str, list[int]]:
        """The float outputs that have a row of a fixed shape for each sample, and that shape."""
        return {
            key.removeprefix("outputs/"): spec.shape[1:].as_list()
            for key, spec in self.specs.items()
            if key.startswith("outputs/") and spec.dtype.is_floating and _has_rows(spec.shape)
        }

    @property
    def dtype(self) -> tf.DType:
        """The float type to compute in."""
        is_double = any(compat.tf_variable(v).dtype == tf.float64 for v in self.weights.values())
        return tf.float64 if is_double else tf.float32

    @property
    def last_dense(self) -> str | None:
        """The path of the last Dense layer that the model calls."""
        dense = [p for p, layer in self.layers.items() if isinstance(layer, keras.layers.Dense)]
        return dense[-1] if dense else None

    @staticmethod
    def flat(outputs: Any) -> Outputs:
        """The inverse of `nested`."""
        return dict(flatten_spec_structure(outputs))

    def per_sample(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Those of the flat outputs that have a sample axis, unlike, say, a learned deviation."""

        def has_samples(key: str, value: tf.Tensor) -> bool:
            spec = self.specs.get(f"outputs/{key}")
            return bool(value.shape.rank) and (spec is None or spec.shape[0] is None)

        return {key: value for key, value in outputs.items() if has_samples(key, value)}

    def nested(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, Any]:
        """Puts flat outputs back in the containers that the model returned them in."""
        rest, nests = dict(outputs), type(self.output_paths)()
        for key, paths in self.output_paths.items():
            if all(path is None or path in rest for path in tf.nest.flatten(paths)):
                nests[key] = map_with_paths(lambda _, path: path and rest.pop(path), paths)
        return nests | rest

    def check_can_adapt(self, paths: Iterable[str], model: PureModel) -> None:
        """Refuses what would otherwise train on, silently, with no adaptation."""
        trainable = model.trainable_variables
        chosen = [path for path in paths if path in trainable]
        if not chosen:
            raise ConfigError(
                "The inner loop would adapt nothing: none of its variables is among the trainable "
                f"ones that the base model's forward pass reads, {list(trainable)}"
            )
        if fixed := [path for path in chosen if path in self.fixed]:
            raise ConfigError(
                f"The inner loop cannot adapt {fixed}: the model reads them through a tf.function "
                "or a reference of its own. Remove that, or leave them out with var_scope."
            )

    def head(self, path: str | None) -> str:
        """Checks a layer's path. None stands for the last Dense layer that the model calls."""
        path = self.last_dense if path is None else path
        if path not in self.layers:
            raise ConfigError(
                f"head: expected the path of one of the layers {list(self.layers)}, found {path!r}."
                + did_you_mean(path or "", self.layers)
            )
        return str(path)


def _has_rows(shape: tf.TensorShape) -> bool:
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()


def survey(model: PureModel, with_labels: bool) -> Survey:
    """Builds `model` as a base model, and looks at its forward pass."""
    for params in (INNER, ADAPTED, OUTER_LOSS):
        model.create_variables(params)
    layers = model.layers
    entered: dict[str, Any] = {}

    def trace(mode: str, size: int, weights: Any) -> tuple[set[str], dict[str, Any], Any]:
        """The variables that a pass reads, what it returns, and its layers' input shapes."""
        features, labels = model.example(mode, size, 14 + size)
        labels = labels if with_labels else None
        shapes: dict[str, tf.TensorShape] = {}

        def note(path: str, call: Any, *args: Any, **kwargs: Any) -> Any:
            entered.setdefault(path, layers[path])
            if args and tf.is_tensor(args[0]):
                shapes.setdefault(path, args[0].shape)
            return call(*args, **kwargs)

        def run() -> dict[str, Any]:
            hooks = {path: functools.partial(note, path) for path in layers}
            with randomness.seed_scope(0):
                forward = model.apply(
                    features, labels, mode, INNER, with_loss=False, weights=weights, hooks=hooks
                )
            return {"outputs": forward.outputs, "labels": labels}

        traced = tf.function(run, autograph=False).get_concrete_function()
        read = {variable.ref() for variable in traced.graph.variables}
        paths = {p for p, v in model.variables.items() if compat.references(v) & read}
        return paths, traced.structured_outputs, shapes

    read, found, small_inputs = trace("train", 2, {})
    with _explained_in_infer(model):  # A head that samples may run only when predicting.
        read |= trace("infer", 2, {})[0] & model.trainable_variables.keys()
    # No inner rates for millions of frozen weights. Checkpoints hold those of other frozen layers.
    encoders = tuple(f"{p}/" for p, layer in layers.items() if isinstance(layer, PretrainedEncoder))
    read -= {path for path in read if path.startswith(encoders)} - model.trainable_variables.keys()
    weights = {path: variable for path, variable in model.variables.items() if path in read}
    stand_ins = {path: tf.zeros(v.shape, v.dtype) for path, v in weights.items()}
    still_read, larger, large_inputs = trace("train", 3, stand_ins)
    small, large = flatten_spec_structure(found), flatten_spec_structure(larger)
    specs = {
        key: tf.TensorSpec(
            value.shape.most_specific_compatible_shape(large[key].shape), value.dtype
        )
        for key, value in small.items()
    }
    paths = map_with_paths(lambda path, leaf: None if leaf is None else path, found["outputs"])
    input_shapes = {
        path: shape[1:].as_list()
        for path, shape in small_inputs.items()
        if shape.is_fully_defined() and shape[:1] == [2] and large_inputs[path] == [3, *shape[1:]]
    }
    labels_of_head = getattr(model.model, "labels_of_head", None)
    return Survey(entered, weights, still_read, specs, paths, input_shapes, labels_of_head)


def has_random_loss(model: PureModel, with_labels: bool) -> bool:
    """Whether the loss in mode "infer" makes draws that no seed fixes.

    It also fails before training, and not at export, if that loss cannot be computed.
    """
    batch = model.example("infer")

    def run() -> None:
        with randomness.seed_scope(0):
            model.apply(*batch, "infer", INNER, weights={}, with_loss=with_labels)

    with _explained_in_infer(model):
        return compilation.first_op(run, lambda op: op.startswith(_UNSEEDED)) is not None


@contextlib.contextmanager
def _explained_in_infer(model: PureModel) -> Iterator[None]:
    try:
        yield
    except (T2RError, AttributeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise ConfigError(
            f'An export adapts with the loss in mode "infer", where {type(model.model).__name__} '
            f"fails: {error}\nGive that mode the labels and the shapes of training. For a critic, "
            "leave action_batch_size unset."
        ) from error


def in_scope(paths: Iterable[str], var_scope: Scope, what: str) -> list[str]:
    """The paths under any of the prefixes: `dense` selects `dense/kernel`, not `dense_1/kernel`."""
    paths = list(paths)
    if var_scope is None:
        return paths
    chosen: set[str] = set()
    for scope in [var_scope] if isinstance(var_scope, str) else var_scope:
        prefix = scope.removeprefix("inner_loop/").rstrip("/")  # TF1 gave base variables that one.
        found = [path for path in paths if not prefix or f"{path}/".startswith(f"{prefix}/")]
        if not found:
            raise ConfigError(f"{what} {scope!r} matches no trainable variable; there are {paths}")
        chosen.update(found)
    return [path for path in paths if path in chosen]
