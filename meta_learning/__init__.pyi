from .condition import Condition
from .context import TaskContext
from .evaluation import FineTuner, FineTuningControl, evaluate_recorded_tasks
from .inner_loops.base import InnerLoop
from .inner_loops.gradient_descent import (
    ANILInnerLoop,
    MAMLInnerLoopGradientDescent,
    MAMLPlusPlusInnerLoop,
    MetaSGDInnerLoop,
    ReptileInnerLoop,
)
from .inner_loops.learned_loss import LearnedLossInnerLoop
from .inner_loops.ridge import RidgeInnerLoop
from .learner import Learner
from .learners.kernel import KernelLearner
from .learners.nearest_neighbor import NearestNeighborLearner
from .maml_model import MAMLModel
from .novelty import squared_distances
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
    "squared_distances",
]
