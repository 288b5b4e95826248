"""Meta-learning: the MAML wrapper, its inner loops, task batches and meta policies."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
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
    from tensor2robot.meta_learning.tasks import (
        FixedLenMetaExamplePreprocessor,
        MAMLPreprocessorV2,
        create_maml_feature_spec,
        create_maml_label_spec,
        make_meta_example,
    )

__all__ = [
    "ANILInnerLoop",
    "FixedLenMetaExamplePreprocessor",
    "LearnedLossInnerLoop",
    "MAMLInnerLoopGradientDescent",
    "MAMLModel",
    "MAMLPlusPlusInnerLoop",
    "MAMLPreprocessorV2",
    "MetaSGDInnerLoop",
    "ReptileInnerLoop",
    "RidgeInnerLoop",
    "create_maml_feature_spec",
    "create_maml_label_spec",
    "make_meta_example",
]

__getattr__, __dir__ = lazy_exports(__name__)
