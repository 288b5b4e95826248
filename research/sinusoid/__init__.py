"""Few-shot regression of sine waves (Finn et al., 2017)."""

from tensor2robot.research.sinusoid.experiment import run_sinusoid
from tensor2robot.research.sinusoid.tasks import SinusoidInputGenerator

__all__ = ["SinusoidInputGenerator", "run_sinusoid"]
