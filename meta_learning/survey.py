"""What inner loops need to know about a base model, found by running it once."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import _keras, randomness
from tensor2robot.errors import ConfigError, T2RError, did_you_mean
from tensor2robot.models import AbstractT2RModel
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.specs.structure import map_with_paths

# The `params` that a base model sees.
INNER = {"maml_inner_loop": True, "use_summaries": False, "is_inner_loop": True}
ADAPTED = {**INNER, "is_inner_loop": False}
OUTER_LOSS = {"use_summaries": False, "is_outer_loss": True}

Scope = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Survey:
    """A base model's parts.

    Attributes:
      layers: By path, in the order in which a forward pass enters them.
      weights: The variables that a forward pass reads, by path. A learned loss's are not here.
      fixed: Those that it reads whatever stands in for them, as a `tf.function` does.
      specs: Of `outputs/<k>` and `labels/<k>`, with None for the sample and time axes.
      output_paths: The outputs in the model's own containers, with each tensor's path in its place.
    """

    layers: dict[str, Any]
    weights: dict[str, Any]
    fixed: set[str]
    specs: dict[str, tf.TensorSpec]
    output_paths: dict[str, Any]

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

    def check_can_adapt(self, paths: Iterable[str], model: AbstractT2RModel) -> None:
        """Refuses what would otherwise train on, silently, with no adaptation."""
        trainable = model.named_trainable_variables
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
        dense = [p for p, layer in self.layers.items() if isinstance(layer, keras.layers.Dense)]
        if path is None and dense:
            return dense[-1]
        if path not in self.layers:
            raise ConfigError(
                f"head: expected the path of one of the layers {list(self.layers)}, found {path!r}."
                + did_you_mean(path or "", self.layers)
            )
        return str(path)


def survey(model: AbstractT2RModel, with_labels: bool) -> Survey:
    """Builds `model` as a base model, and looks at one forward pass."""
    for params in (INNER, ADAPTED, OUTER_LOSS):
        model._create_variables(params)
    layers = model.named_layers
    entered: dict[str, Any] = {}

    def note(path: str, call: Any, *args: Any, **kwargs: Any) -> Any:
        entered.setdefault(path, layers[path])
        return call(*args, **kwargs)

    hooks = {path: functools.partial(note, path) for path in layers}

    def run(batch: tuple[Any, Any], values: Any = None) -> dict[str, Any]:
        features, labels = batch[0], batch[1] if with_labels else None
        with randomness.seed_scope(0):
            forward = model._forward(
                features, labels, "train", INNER, with_loss=False, values=values, hooks=hooks
            )
        return {"outputs": forward.outputs, "labels": labels}

    def trace(batch: tuple[Any, Any], values: Any = None) -> tuple[dict[str, Any], Any]:
        """The variables that a pass reads, and what it returns."""
        traced = tf.function(lambda: run(batch, values), autograph=False).get_concrete_function()
        read = {variable.ref() for variable in traced.graph.variables}
        variables = model.named_variables.items()
        return {
            p: v for p, v in variables if _keras.references(v) & read
        }, traced.structured_outputs

    weights, found = trace(model._dummy_batch("train"))
    stand_ins = {path: tf.zeros(v.shape, v.dtype) for path, v in weights.items()}
    still_read, larger = trace(model._dummy_batch("train", size=3, length=17), stand_ins)
    small, large = flatten_spec_structure(found), flatten_spec_structure(larger)
    specs = {
        key: tf.TensorSpec(
            value.shape.most_specific_compatible_shape(large[key].shape), value.dtype
        )
        for key, value in small.items()
    }
    paths = map_with_paths(lambda path, leaf: None if leaf is None else path, found["outputs"])
    return Survey(entered, weights, set(still_read), specs, paths)


def check_adapts_when_serving(model: AbstractT2RModel, with_labels: bool) -> None:
    """Fails before training, not at export, if the loss cannot be computed in mode "infer"."""
    features, labels = model._dummy_batch("infer")
    try:
        with randomness.seed_scope(0):
            model._forward(features, labels, "infer", INNER, with_loss=with_labels)
    except (T2RError, AttributeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise ConfigError(
            f'An export adapts with the loss in mode "infer", where {type(model).__name__} fails: '
            f"{error}\nGive that mode the labels and the shapes of training. For a critic, leave "
            "action_batch_size unset."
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
