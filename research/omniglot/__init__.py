"""Few-shot classification of handwritten characters (Lake et al., 2015)."""

from tensor2robot.research.omniglot.experiment import run_omniglot
from tensor2robot.research.omniglot.model import OmniglotModel

__all__ = ["OmniglotModel", "run_omniglot"]
