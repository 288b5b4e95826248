"""What inner loops need to know about a base model, found by running it once."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import _keras, randomness
from tensor2robot.errors import ConfigError, did_you_mean
from tensor2robot.models import AbstractT2RModel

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
      outputs: What a forward pass returned for a made-up batch.
      labels: That batch's labels.
    """

    layers: dict[str, Any]
    weights: dict[str, Any]
    outputs: dict[str, tf.Tensor]
    labels: Any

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
    features, labels = model._dummy_batch("train")
    shown = labels if with_labels else None

    def run() -> dict[str, tf.Tensor]:
        with randomness.seed_scope(0):
            return model._forward(
                features, shown, "train", INNER, with_loss=False, hooks=hooks
            ).outputs

    traced = tf.function(run, autograph=False).get_concrete_function()
    read = {variable.ref() for variable in traced.graph.variables}

    def is_read(variable: tf.Variable) -> bool:
        # Under a strategy, the graph lists a mirrored variable's copies.
        return any(part.ref() in read for part in (variable, *getattr(variable, "values", ())))

    weights = {p: v for p, v in model.named_variables.items() if is_read(_keras.tf_variable(v))}
    return Survey(entered, weights, run(), labels)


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
