"""Whole systems, one folder each, built from the library's public parts."""

# Each experiment's folder and summary. The folder holds `configs/<name>.gin`, and its package has
# `run_<name>(out, seed)`, which returns the metrics.
EXPERIMENTS = {
    "pose_env": ("pose_env", "a camera policy corrects its calibration from 4 demonstrations"),
    "sinusoid": ("sinusoid", "few-shot regression with MAML, Meta-SGD and a ridge head"),
    "omniglot": ("omniglot", "5-way 1-shot classification of handwritten characters"),
}

__all__ = ["EXPERIMENTS"]
