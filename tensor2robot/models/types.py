"""Names for what flows between a model, a learner and a trainer."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import tensorflow as tf

# Features or labels, with one row for each sample, in the containers of the model's specs.
Batch: TypeAlias = Any
# What a model's forward function returns, by name.
Outputs: TypeAlias = dict[str, tf.Tensor]
# Values of variables, by their paths, such as `dense_1/kernel`.
Weights: TypeAlias = dict[str, tf.Tensor]
# All that a learner keeps of one task's demonstrations.
TaskState: TypeAlias = dict[str, tf.Tensor]
# Hints that a wrapper or a trainer passes to a model's methods.
Params: TypeAlias = Mapping[str, Any] | None
