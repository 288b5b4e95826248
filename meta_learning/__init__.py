"""Meta-learning: the MAML wrapper, its inner loops, task batches and meta policies."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.meta_learning.evaluation import (
        FineTuner,
        FineTuningControl,
        evaluate_recorded_tasks,
    )
    from tensor2robot.meta_learning.inner_loops.gradient_descent import (
        ANILInnerLoop,
        MAMLInnerLoopGradientDescent,
        MAMLPlusPlusInnerLoop,
        MetaSGDInnerLoop,
        ReptileInnerLoop,
    )
    from tensor2robot.meta_learning.inner_loops.learned_loss import LearnedLossInnerLoop
    from tensor2robot.meta_learning.inner_loops.ridge import RidgeInnerLoop
    from tensor2robot.meta_learning.maml_model import MAMLModel
    from tensor2robot.meta_learning.policies import (
        FixedLengthSequentialRegressionPolicy,
        MAMLCEMPolicy,
        MAMLRegressionPolicy,
        MetaLearningPolicy,
        ScheduledExplorationMAMLRegressionPolicy,
    )
    from tensor2robot.meta_learning.tasks import (
        FewShotInputGenerator,
        FixedLenMetaExamplePreprocessor,
        FunctionTaskInputGenerator,
        MAMLPreprocessorV2,
        TaskDataset,
        TaskInputGenerator,
        TaskSplit,
        create_maml_feature_spec,
        create_maml_label_spec,
        expand_batch_dims,
        flatten_batch_examples,
        load_task_split,
        make_meta_example,
        merge_first_n_dims,
        multi_batch_apply,
        unflatten_batch_examples,
    )

__all__ = [
    "ANILInnerLoop",
    "FewShotInputGenerator",
    "FineTuner",
    "FineTuningControl",
    "FixedLenMetaExamplePreprocessor",
    "FixedLengthSequentialRegressionPolicy",
    "FunctionTaskInputGenerator",
    "LearnedLossInnerLoop",
    "MAMLCEMPolicy",
    "MAMLInnerLoopGradientDescent",
    "MAMLModel",
    "MAMLPlusPlusInnerLoop",
    "MAMLPreprocessorV2",
    "MAMLRegressionPolicy",
    "MetaLearningPolicy",
    "MetaSGDInnerLoop",
    "ReptileInnerLoop",
    "RidgeInnerLoop",
    "ScheduledExplorationMAMLRegressionPolicy",
    "TaskDataset",
    "TaskInputGenerator",
    "TaskSplit",
    "create_maml_feature_spec",
    "create_maml_label_spec",
    "evaluate_recorded_tasks",
    "expand_batch_dims",
    "flatten_batch_examples",
    "load_task_split",
    "make_meta_example",
    "merge_first_n_dims",
    "multi_batch_apply",
    "unflatten_batch_examples",
]

__getattr__, __dir__ = lazy_exports(__name__)
