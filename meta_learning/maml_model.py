"""The task model that adapts by changing its base model's weights."""

from collections.abc import Callable
from typing import Any

import gin

from tensor2robot.meta_learning.inner_loops.base import InnerLoop
from tensor2robot.meta_learning.inner_loops.gradient_descent import MAMLInnerLoopGradientDescent
from tensor2robot.meta_learning.learners.inner_loop import CONDITION_OUTPUT, InnerLoopLearner
from tensor2robot.meta_learning.survey import Scope
from tensor2robot.meta_learning.task_model import TaskModel, check_instance, main_output
from tensor2robot.models import AbstractT2RModel
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct


@gin.configurable
class MAMLModel(TaskModel):
    """Trains `base_model` so that a few inner steps on a task's demonstrations fit it to the task.

    Args:
      base_model: As in `TaskModel`.
      preprocessor_cls: As in `TaskModel`.
      num_inner_loop_steps: In training; at least 1.
      var_scope: As in `TaskModel`.
      use_parallel_for: As in `TaskModel`.
      inner_loop: How to adapt. None: `MAMLInnerLoopGradientDescent()`.
      num_test_inner_loop_steps: In evaluation and exports. None: as in training.
      keep_best_step: Outside training, whether to keep the step with the least condition loss
        rather than the last. A step that is not finite is never kept.
      transductive_batch_norm: Whether inference samples are normalised by their own statistics, as
        in the MAML paper. Each prediction then depends on the others in its batch.
      tasks_per_chunk: As in `TaskModel`.
      recompute_inner_steps: Whether training takes each inner step again for the outer gradient,
        rather than keep its activations. The results are the same, in less memory and more time.
      **kwargs: For `TaskModel`.

    Raises:
      ConfigError: If an argument is not of its kind.
    """

    adjustable_settings = ("num_test_inner_loop_steps", "keep_best_step", "recompute_inner_steps")
    _SELECTED = ("condition_output", "inference_output")

    def __init__(
        self,
        base_model: AbstractT2RModel,
        preprocessor_cls: Callable[..., AbstractPreprocessor] | None = None,
        num_inner_loop_steps: int = 1,
        var_scope: Scope = None,
        use_parallel_for: bool | None = None,
        inner_loop: InnerLoop | None = None,
        num_test_inner_loop_steps: int | None = None,
        keep_best_step: bool = True,
        transductive_batch_norm: bool = False,
        tasks_per_chunk: int | None = None,
        recompute_inner_steps: bool = False,
        **kwargs: Any,
    ) -> None:
        self.inner_loop = MAMLInnerLoopGradientDescent() if inner_loop is None else inner_loop
        check_instance("MAMLModel.inner_loop", self.inner_loop, InnerLoop)
        steps = max(1, num_inner_loop_steps)
        test_steps = max(1, num_test_inner_loop_steps or steps)
        super().__init__(
            base_model,
            learner=InnerLoopLearner(
                self.inner_loop,
                steps,
                test_steps,
                keep_best_step,
                transductive_batch_norm,
                recompute_inner_steps,
            ),
            preprocessor_cls=preprocessor_cls,
            var_scope=var_scope,
            use_parallel_for=use_parallel_for,
            tasks_per_chunk=tasks_per_chunk,
            **kwargs,
        )

    def _select_inference_output(self, predictions: TensorSpecStruct) -> TensorSpecStruct:
        """Adds `condition_output` and `inference_output`; override it to choose what they are.

        By default they are the base model's `inference_output`, or else its first output.
        """
        outputs = predictions[CONDITION_OUTPUT]
        name = main_output(self.pure.survey, outputs)
        predictions.condition_output = outputs[name]
        predictions.inference_output = predictions.full_inference_output[name]
        return predictions
