"""Few-shot regression of sine waves (Finn et al., 2017)."""

from tensor2robot.research.sinusoid.experiment import run_sinusoid

__all__ = ["run_sinusoid"]
