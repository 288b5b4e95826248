"""Few-shot classification of handwritten characters (Lake et al., 2015)."""

from tensor2robot.research.omniglot.experiment import OmniglotModel, run_omniglot

__all__ = ["OmniglotModel", "run_omniglot"]
