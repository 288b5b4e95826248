"""What a run's folder says of the job that trained it."""

from tensor2robot.training.model_dir import describe_run, format_run

__all__ = ["describe_run", "format_run"]
