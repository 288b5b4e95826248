"""A training graph's summaries: ops in the graph for Estimator, a host call for TPUEstimator."""

from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.models import AbstractT2RModel
from tensor2robot.models.results import scalars_of
from tensor2robot.training.estimator.train_op import TrainOp
from tensor2robot.training.golden_values import golden_tensors


class GraphSummaries(NamedTuple):
    """What hooks get as `values`, and the hooks that the graph's own summaries need."""

    values: dict[str, tf.Tensor]
    hooks: list[Any]


class _WriterHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, writer: Any) -> None:
        self._init, self._close = writer.init(), writer.close()

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._init)

    def end(self, session: Any) -> None:
        session.run(self._close)


def add_graph_summaries(
    model: AbstractT2RModel, batch: Any, train: TrainOp, seed: int, folder: str, golden: bool
) -> GraphSummaries:
    """Adds the model's summaries, as they are after the step, to the graph's collection."""
    v1, writer = tf.compat.v1, tf.summary.create_file_writer(folder)
    with (
        tf.control_dependencies([train.op]),
        writer.as_default(step=train.number),
        randomness.seed_scope(seed, train.number - 1),
    ):
        if golden:
            with golden_tensors() as tensors:
                values = model.compute_summaries(*batch)
        else:
            values, tensors = model.compute_summaries(*batch), {}
    for name, value in values.items():
        if name != "loss":
            summary = v1.summary.histogram if value.shape.rank else v1.summary.scalar
            summary(name, tf.cast(value, tf.float32))
    if not (writes := v1.summary.all_v2_summary_ops()):
        return GraphSummaries({**values, **tensors}, [])
    # `tf.summary` ops write for themselves. An empty summary has them run when the rest do.
    with tf.control_dependencies(writes):
        v1.add_to_collection(v1.GraphKeys.SUMMARIES, tf.identity(b""))
    return GraphSummaries({**values, **tensors}, [_WriterHook(writer)])


def create_host_call(
    model: AbstractT2RModel, batch: Any, train: TrainOp, seed: int, config: Any, with_outputs: bool
) -> tuple[Any, list[tf.Tensor]]:
    """Has the host write the loss, the learning rate and the scalar train outputs."""
    every, scalars = config.save_summary_steps, {}

    def train_outputs() -> dict[str, tf.Tensor]:
        with randomness.seed_scope(seed, train.number - 1):
            features, labels = model.pure.check(batch[0], batch[1], "train")
            return scalars_of(model.pure.apply(features, labels, "train").train_outputs)

    if with_outputs:
        traced = tf.function(train_outputs, autograph=False).get_concrete_function()
        if like := traced.structured_outputs:
            blanks = {name: tf.zeros([], value.dtype) for name, value in like.items()}
            scalars = tf.cond(tf.equal(train.number % every, 0), lambda: traced(), lambda: blanks)
    scalars["loss"] = train.loss
    if train.learning_rate is not None:
        scalars["learning_rate"] = train.learning_rate

    def write(steps: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        step = tf.cast(steps[0], tf.int64)  # Each tensor has a row from every core.
        writer = tf.summary.create_file_writer(config.model_dir)
        with writer.as_default(step=step), tf.summary.record_if(tf.equal(step % every, 0)):
            pairs = zip(scalars, values, strict=True)
            return [tf.summary.scalar(name, tf.reduce_mean(value)) for name, value in pairs]

    rows = [tf.cast(train.number, tf.int32), *(tf.cast(v, tf.float32) for v in scalars.values())]
    return write, [tf.reshape(row, [1]) for row in rows]
