"""What the outer loop gathers over a batch of tasks: gradients, metrics and summaries."""

import functools
from typing import Any

import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.meta_learning import task_pass
from tensor2robot.meta_learning.pure_task_model import PureTaskModel
from tensor2robot.meta_learning.survey import OUTER_LOSS
from tensor2robot.meta_learning.task_map import (
    TaskFunction,
    Tensors,
    differentiated_together,
    mean_over_tasks,
)
from tensor2robot.meta_learning.task_pass import prefixed
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import AbstractT2RModel, Gradients, Mean
from tensor2robot.models.forward import Forward
from tensor2robot.models.results import add_losses, as_mean, dense_gradients
from tensor2robot.specs import TensorSpecStruct
from tensor2robot.specs.keys import ADAPTED_OUTPUT, UNADAPTED_OUTPUT


def gradients(pure: PureTaskModel, tasks: Tensors, vectorize: bool, chunk: int | None) -> Gradients:
    """The mean of the tasks' meta-gradients.

    In a loop, each is taken inside its task's function: differentiating through the loop is far
    slower, and keeps every task's activations alive at once. Vectorised tasks are differentiated
    together where they can be, so that a shared weight's gradient is one matrix product.
    """
    variables = {p: compat.tf_variable(v) for p, v in pure.model.named_trainable_variables.items()}
    sources = list(variables.values())

    def of_task(task: Tensors) -> dict[str, tf.Tensor]:
        batch = TensorSpecStruct((key, tf.expand_dims(value, 0)) for key, value in task.items())
        forward = pure.apply(batch, under(batch, task_pass.LABELS), "train")
        statistics = {
            k: v[0] for k, v in under(forward.outputs, task_pass.TRAINING_STATISTICS).items()
        }
        return {"loss": forward.loss, **prefixed(_shift_variances(statistics, +1), "moments")}

    def with_gradients(function: TaskFunction, tasks: Tensors) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            results = function(tasks)
        pure.warn_of_strays(tape)
        found = zip(variables, dense_gradients(tape, results["loss"], sources), strict=True)
        return results | prefixed(dict(found), "gradients")

    is_whole = vectorize and chunk is None
    means = (
        is_whole and differentiated_together(with_gradients, of_task, tasks)
    ) or mean_over_tasks(functools.partial(with_gradients, of_task), tasks, vectorize, chunk)
    loss, result = means["loss"], [means[f"gradients/{path}"] for path in variables]
    with tf.GradientTape() as tape:
        penalties = pure.penalties()
        loss = add_losses(loss, penalties)
    if penalties:
        extra = tape.gradient(loss, sources)
        result = [g if more is None else g + more for g, more in zip(result, extra, strict=True)]
    pooled = _shift_variances(under(means, "moments"), -1)
    return Gradients(loss, result, pure.moving_average_updates(pooled))


def _shift_variances(statistics: Tensors, sign: int) -> dict[str, tf.Tensor]:
    """Variances to second moments, or back. Averaging those counts the spread between tasks too."""
    return {
        key: tf.maximum(value + sign * tf.square(statistics[f"{key[: -len('variance')]}mean"]), 0)
        if key.endswith("variance")
        else value
        for key, value in statistics.items()
    }


def task_metrics(model: AbstractT2RModel, batch: Any, scored: Forward) -> dict[str, tf.Tensor]:
    """The base model's metrics on one task, each as [total, count]. A plain value counts once."""
    arguments = (scored.outputs, scored.loss, scored.train_outputs, "eval", None, dict(OUTER_LOSS))
    metrics = {"loss": scored.loss, **(model.model_eval_fn(batch[0], batch[1], *arguments) or {})}
    return {name: tf.stack(as_mean(value, 1)) for name, value in metrics.items()}


def sum_metrics(stacked: Tensors) -> dict[str, Mean]:
    """Sums stacked `task_metrics` over tasks, leaving out the loss, which has its own path."""
    sums = {name: tf.reduce_sum(value, 0) for name, value in stacked.items() if name != "loss"}
    return {name: Mean(value[0], value[1]) for name, value in sums.items()}


def summaries(pure: PureTaskModel, tasks: Tensors, forward: Forward) -> dict[str, tf.Tensor]:
    """Runs the base model's `add_summaries` on the first task, and returns the meta summaries."""
    adapted = under(forward.outputs, ADAPTED_OUTPUT)
    side = pure.side({key: value[0] for key, value in tasks.items()}, "train")
    scored = side.score(side.unpadded({key: value[0] for key, value in adapted.items()}))
    params = {**OUTER_LOSS, "use_summaries": True}
    pure.base.model.add_summaries(
        *side.batch, scored.outputs, scored.loss, scored.train_outputs, "train", None, params
    )
    losses = forward.outputs.get(task_pass.INNER_LOSSES)
    inner_losses = [] if losses is None else tf.unstack(tf.reduce_mean(losses, 0))
    unadapted = under(forward.outputs, UNADAPTED_OUTPUT)
    return {
        **(forward.train_outputs or {}),
        **{f"inner_loss_{number}": loss for number, loss in enumerate(inner_losses)},
        **{path: tf.convert_to_tensor(variable) for path, variable in pure.learned.items()},
        **{f"delta/{k}": adapted[k] - v for k, v in unadapted.items() if v.dtype.is_floating},
    }
