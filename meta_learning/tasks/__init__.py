"""Task batches: their specs, their preprocessors, and generators that draw them from data."""

from tensor2robot.meta_learning.tasks.generators import FunctionTaskInputGenerator
from tensor2robot.meta_learning.tasks.meta_specs import (
    create_maml_feature_spec,
    create_maml_label_spec,
    expand_batch_dims,
    flatten_batch_examples,
    merge_first_n_dims,
    multi_batch_apply,
)
from tensor2robot.meta_learning.tasks.pool_generators import (
    FewShotInputGenerator,
    TaskInputGenerator,
)
from tensor2robot.meta_learning.tasks.preprocessors import (
    FixedLenMetaExamplePreprocessor,
    MAMLPreprocessorV2,
    make_meta_example,
)
from tensor2robot.meta_learning.tasks.split import TaskSplit, load_task_split
from tensor2robot.meta_learning.tasks.task_dataset import TaskDataset
from tensor2robot.specs.keys import CONDITION_MASK, INFERENCE_MASK

__all__ = [
    "CONDITION_MASK",
    "INFERENCE_MASK",
    "FewShotInputGenerator",
    "FixedLenMetaExamplePreprocessor",
    "FunctionTaskInputGenerator",
    "MAMLPreprocessorV2",
    "TaskDataset",
    "TaskInputGenerator",
    "TaskSplit",
    "create_maml_feature_spec",
    "create_maml_label_spec",
    "expand_batch_dims",
    "flatten_batch_examples",
    "load_task_split",
    "make_meta_example",
    "merge_first_n_dims",
    "multi_batch_apply",
]
