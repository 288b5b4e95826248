from .distances import precise_matmul, squared_distances
from .evaluation import FineTuner, FineTuningControl, evaluate_recorded_tasks
from .inner_loop import Condition, InnerLoop
from .inner_loops import (
    ANILInnerLoop,
    LearnedLossInnerLoop,
    MAMLInnerLoopGradientDescent,
    MAMLPlusPlusInnerLoop,
    MetaSGDInnerLoop,
    ReptileInnerLoop,
    RidgeInnerLoop,
)
from .learner import Learner, TaskContext, TaskResult
from .learners import KernelLearner, NearestNeighborLearner
from .maml_model import MAMLModel
from .policies import (
    FixedLengthSequentialRegressionPolicy,
    MAMLCEMPolicy,
    MAMLRegressionPolicy,
    MetaLearningPolicy,
    ScheduledExplorationMAMLRegressionPolicy,
)
from .task_model import TaskModel
from .tasks import (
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
)

__all__ = [
    "ANILInnerLoop",
    "Condition",
    "FewShotInputGenerator",
    "FineTuner",
    "FineTuningControl",
    "FixedLenMetaExamplePreprocessor",
    "FixedLengthSequentialRegressionPolicy",
    "FunctionTaskInputGenerator",
    "InnerLoop",
    "KernelLearner",
    "LearnedLossInnerLoop",
    "Learner",
    "MAMLCEMPolicy",
    "MAMLInnerLoopGradientDescent",
    "MAMLModel",
    "MAMLPlusPlusInnerLoop",
    "MAMLPreprocessorV2",
    "MAMLRegressionPolicy",
    "MetaLearningPolicy",
    "MetaSGDInnerLoop",
    "NearestNeighborLearner",
    "ReptileInnerLoop",
    "RidgeInnerLoop",
    "ScheduledExplorationMAMLRegressionPolicy",
    "TaskContext",
    "TaskDataset",
    "TaskInputGenerator",
    "TaskModel",
    "TaskResult",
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
    "precise_matmul",
    "squared_distances",
]
