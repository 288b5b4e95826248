"""What learners need to know about a base model, found by tracing its forward pass."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError, T2RError, did_you_mean
from tensor2robot.models import Outputs, PureModel, compilation
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.specs.structure import map_with_paths
from tensor2robot.specs.window import CHUNK_MASK

# The `params` that a base model sees.
INNER = {"maml_inner_loop": True, "use_summaries": False, "is_inner_loop": True}
ADAPTED = {**INNER, "is_inner_loop": False}
OUTER_LOSS = {"use_summaries": False, "is_outer_loss": True}

_UNSEEDED = ("Random", "TruncatedNormal", "Multinomial", "Rng")
_LOGIT = 10.0  # Of a sample's own class. The others' are 0.

Scope = str | Sequence[str] | None


class _Trace(NamedTuple):
    read: set[str]  # The paths of the variables that the pass read.
    results: dict[str, Any]  # Its `outputs` and `labels`.
    input_shapes: dict[str, tf.TensorShape]  # By layer, in the order of their first calls.
    varying: set[str]  # The layers whose outputs depend on a stand-in weight or a random draw.


class ModelStructure:
    """A base model's layers, weights and outputs, and which of the outputs predict its labels.

    Attributes:
      model: The base model.
      layers: By path, in the order in which a forward pass enters them.
      weights: The variables that a forward pass reads, by path. A learned loss's are not here, nor
        a pretrained layer's frozen ones.
      specs: Of `outputs/<k>` and `labels/<k>`, with None for the sample and time axes.
      input_shapes: By layer, the shape of one sample's input, where that is fixed.
      row_shapes: By float output, the shape of one sample's row, where that is fixed.
      dtype: The float type to compute in.
      last_dense: The path of the last Dense layer that the model calls, if there is one.
      labels_of_head: The labels that this layer outputs, end to end. None: the model does not say.
    """

    def __init__(
        self, model: PureModel, with_labels: bool, predicted_labels: Mapping[str, str] | None
    ) -> None:
        self.model, self._with_labels, self._predicted_labels = model, with_labels, predicted_labels
        self._constant_layers: dict[tuple[str, ...], set[str]] = {}
        for params in (INNER, ADAPTED, OUTER_LOSS):
            model.create_variables(params)
        layers, trainable = model.layers, model.trainable_variables.keys()

        small = self._trace("train", 2)
        with self._explain_failure_in_infer():  # A head that samples may run only when predicting.
            predicting = self._trace("infer", 2)
        self.layers = {path: layers[path] for path in small.input_shapes | predicting.input_shapes}
        read = small.read | (predicting.read & trainable)
        # No inner rates for millions of frozen weights. Checkpoints have other frozen ones'.
        pretrained = tuple(f"{p}/" for p in layers if getattr(layers[p], "is_pretrained", False))
        read -= {path for path in read if path.startswith(pretrained)} - trainable
        self.weights = {path: v for path, v in model.variables.items() if path in read}

        # A larger batch shows which axes are the samples', and which weights ignore stand-ins.
        large = self._trace("train", 3, self.weights)
        self._fixed = large.read
        larger = flatten_spec_structure(large.results)
        self.specs = {
            key: tf.TensorSpec(x.shape.most_specific_compatible_shape(larger[key].shape), x.dtype)
            for key, x in flatten_spec_structure(small.results).items()
        }
        self.input_shapes: dict[str, list[int]] = {}
        for path, shape in small.input_shapes.items():
            is_fixed = shape.is_fully_defined() and shape[:1] == [2]
            if is_fixed and large.input_shapes[path] == [3, *shape[1:]]:
                self.input_shapes[path] = shape[1:].as_list()
        self.row_shapes = {
            key: spec.shape[1:].as_list()
            for key, spec in self._specs_under("outputs/").items()
            if spec.dtype.is_floating and _has_rows(spec.shape)
        }
        self._labels = {k: v for k, v in self._specs_under("labels/").items() if k != CHUNK_MASK}
        self._output_paths = map_with_paths(
            lambda path, leaf: None if leaf is None else path, small.results["outputs"]
        )

        is_double = any(compat.tf_variable(v).dtype == tf.float64 for v in self.weights.values())
        self.dtype = tf.float64 if is_double else tf.float32
        dense = [p for p, layer in self.layers.items() if isinstance(layer, keras.layers.Dense)]
        self.last_dense = dense[-1] if dense else None
        self.labels_of_head: list[str] | None = getattr(model.model, "labels_of_head", None)

    def _specs_under(self, prefix: str) -> dict[str, tf.TensorSpec]:
        return {k.removeprefix(prefix): v for k, v in self.specs.items() if k.startswith(prefix)}

    def _trace(
        self, mode: str, size: int, replaced: Collection[str] = (), draws_vary: bool = True
    ) -> _Trace:
        """Traces a pass over `size` samples, with stand-ins for the `replaced` weights."""
        model, variables = self.model, self.model.variables
        features, labels = model.example(mode, size, 14 + size)
        labels = labels if self._with_labels else None
        shapes: dict[str, tf.TensorShape] = {}
        produced: list[tuple[str, tf.Operation]] = []
        varying_ops: set[tf.Operation] = set()

        def note(path: str, call: Any, *args: Any, **kwargs: Any) -> Any:
            has_tensor = args and tf.is_tensor(args[0])
            shapes.setdefault(path, args[0].shape if has_tensor else tf.TensorShape(None))
            outputs = call(*args, **kwargs)
            tensors = [x for x in tf.nest.flatten(outputs) if tf.is_symbolic_tensor(x)]
            produced.extend((path, x.op) for x in tensors)
            return outputs

        def run() -> dict[str, Any]:
            weights = {p: tf.zeros(variables[p].shape, variables[p].dtype) for p in replaced}
            varying_ops.update(weight.op for weight in weights.values())
            seed = tf.constant(0)
            if draws_vary:
                varying_ops.add(seed.op)
            hooks = {path: functools.partial(note, path) for path in model.layers}
            with randomness.seed_scope(seed):
                forward = model.apply(
                    features, labels, mode, INNER, with_loss=False, weights=weights, hooks=hooks
                )
            return {"outputs": forward.outputs, "labels": labels}

        traced = tf.function(run, autograph=False).get_concrete_function()
        for op in traced.graph.get_operations():
            is_draw = draws_vary and op.type.startswith(_UNSEEDED)
            if is_draw or any(x.op in varying_ops for x in op.inputs):
                varying_ops.add(op)
        # What a layer makes inside a loop's body differs in each turn.
        varying = {
            path for path, op in produced if op in varying_ops or op.graph is not traced.graph
        }
        references = {variable.ref() for variable in traced.graph.variables}
        read = {path for path, v in variables.items() if compat.references(v) & references}
        return _Trace(read, traced.structured_outputs, shapes, varying)

    @contextlib.contextmanager
    def _explain_failure_in_infer(self) -> Iterator[None]:
        try:
            yield
        except (T2RError, AttributeError, ValueError, tf.errors.InvalidArgumentError) as error:
            raise ConfigError(
                'An export adapts with the loss in mode "infer", where '
                f"{type(self.model.model).__name__} fails: {error}\nGive that mode the labels and "
                "the shapes of training. For a critic, leave action_batch_size unset."
            ) from error

    # For inner loops.

    def check_can_adapt(self, paths: Collection[str]) -> None:
        """Refuses what would otherwise train on, silently, with no adaptation."""
        if not paths:
            raise ConfigError(
                "The inner loop would adapt nothing: none of its variables is among the trainable "
                "ones that the base model's forward pass reads, "
                f"{list(self.model.trainable_variables)}"
            )
        if fixed := [path for path in paths if path in self._fixed]:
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

    def find_constant_layers(self, adapted: Sequence[str], draws_vary: bool) -> set[str]:
        """Returns the layers whose outputs stay the same while the `adapted` weights change."""
        if all(path in adapted or "moving_" in path for path in self.model.variables):
            return set()
        key = tuple(adapted)
        if key not in self._constant_layers:
            traces = [self._trace(mode, 2, adapted, draws_vary) for mode in ("train", "infer")]
            self._constant_layers[key] = self.layers.keys() - traces[0].varying - traces[1].varying
        return self._constant_layers[key]

    @functools.cached_property
    def has_random_loss(self) -> bool:
        """Whether the loss in mode "infer" makes draws that no seed fixes."""
        batch = self.model.example("infer")

        def run() -> None:
            with randomness.seed_scope(0):
                self.model.apply(*batch, "infer", INNER, weights={}, with_loss=self._with_labels)

        with self._explain_failure_in_infer():
            return compilation.first_op(run, lambda op: op.startswith(_UNSEEDED)) is not None

    # Outputs.

    def nest(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, Any]:
        """Puts flat outputs back in the containers that the model returned them in."""
        rest, nests = dict(outputs), type(self._output_paths)()
        for key, paths in self._output_paths.items():
            if all(path is None or path in rest for path in tf.nest.flatten(paths)):
                nests[key] = map_with_paths(lambda _, path: path and rest.pop(path), paths)
        return nests | rest

    def has_samples(self, key: str, value: tf.Tensor) -> bool:
        """Whether a flat output has a sample axis, unlike, say, a learned deviation."""
        spec = self.specs.get(f"outputs/{key}")
        return bool(value.shape.rank) and (spec is None or spec.shape[0] is None)

    def main_output(self, outputs: Mapping[str, Any]) -> str:
        """Among flat outputs, `inference_output`, or else the model's first."""
        paths = [path for output in self._output_paths.values() for path in tf.nest.flatten(output)]
        return next(key for key in ("inference_output", *paths, *outputs) if key in outputs)

    # Targets: the labels that the model predicts, as one vector for each sample.

    @functools.cached_property
    def _label_of_output(self) -> dict[str, str]:
        pairs = dict(self._predicted_labels or self._pair_outputs_with_labels())
        if not pairs or not all(self._fits(*pair) for pair in pairs.items()):
            labels = {key: spec.shape[1:].as_list() for key, spec in self._labels.items()}
            raise ConfigError(
                "This learner answers in place of the base model's predictions of its labels, and "
                "cannot tell which those are. In training, the outputs have the shapes "
                f"{self.row_shapes}, and the labels {labels}. Set TaskModel.predicted_labels = "
                "{'output': 'label'}. A head that gives a distribution, or samples from one, "
                "needs MAMLModel instead."
            )
        return pairs

    def _pair_outputs_with_labels(self) -> dict[str, str]:
        shapes = self.row_shapes
        pairs = {key: key for key in shapes if key in self._labels}
        main = "inference_output" if "inference_output" in shapes else next(iter(shapes), "")
        # Beside outputs that are named like labels, the main one repeats the first of them.
        fitting = [label for label in self._labels if self._fits(main, label)]
        if main not in pairs and (pairs.keys() & fitting or len(fitting) == 1):
            pairs[main] = next((label for label in fitting if label in pairs), fitting[0])
        return pairs

    def _fits(self, output: str, label: str) -> bool:
        if output not in self.row_shapes or label not in self._labels:
            return False
        shape, spec = self.row_shapes[output], self._labels[label]
        size = spec.shape[1:].num_elements()
        return size == math.prod(shape) or (spec.dtype.is_integer and size == math.prod(shape[:-1]))

    @functools.cached_property
    def _output_of_label(self) -> dict[str, str]:
        """By label, in the order of the vector, the first output that predicts it."""
        first = {label: key for key, label in reversed(self._label_of_output.items())}
        return dict(sorted(first.items()))

    def _size(self, output: str) -> int:
        return math.prod(self.row_shapes[output])

    def join_labels(self, labels: Mapping[str, tf.Tensor]) -> tf.Tensor:
        parts = []
        for label, output in self._output_of_label.items():
            value = labels[label]
            if self._labels[label].shape[1:].num_elements() != self._size(output):
                value = _LOGIT * tf.one_hot(value, self.row_shapes[output][-1])
            value = tf.reshape(tf.cast(value, self.dtype), [-1, self._size(output)])
            parts.append(_fill_chunks(value, labels[CHUNK_MASK]) if CHUNK_MASK in labels else value)
        return tf.concat(parts, -1)

    def join_outputs(self, outputs: Outputs) -> tf.Tensor:
        keys = self._output_of_label.values()
        parts = [tf.reshape(outputs[key], [-1, self._size(key)]) for key in keys]
        return tf.cast(tf.concat(parts, -1), self.dtype)

    def split_targets(self, targets: tf.Tensor) -> Outputs:
        sizes = [self._size(output) for output in self._output_of_label.values()]
        parts = dict(zip(self._output_of_label, tf.split(targets, sizes, -1), strict=True))
        return {
            key: tf.reshape(parts[label], [-1, *self.row_shapes[key]])
            for key, label in self._label_of_output.items()
        }


def _has_rows(shape: tf.TensorShape) -> bool:
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()


def _fill_chunks(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Gives each masked step of a chunk the last real step before it, or else the mean."""
    steps, size = mask.shape[1], values.shape[1]
    is_real = tf.not_equal(tf.reshape(mask, [-1, steps, 1]), 0)
    values = tf.where(is_real, tf.reshape(values, [-1, steps, size // steps]), 0)
    count = tf.reduce_sum(tf.cast(is_real, values.dtype))
    filled = [tf.reduce_sum(values, [0, 1]) / tf.maximum(count, 1)]
    for step in range(steps):
        filled.append(tf.where(is_real[:, step], values[:, step], filled[-1]))
    return tf.concat(filled[1:], -1)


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
