"""Checkpoints: write, find, restore and warm-start. Variables go by their stable paths."""

from tensor2robot.checkpoints.files import (
    Checkpoint,
    find_checkpoint,
    latest_checkpoint,
    list_checkpoints,
)
from tensor2robot.checkpoints.model_state import (
    default_init_from_checkpoint_fn,
    restore_model,
    save_model,
)

__all__ = [
    "Checkpoint",
    "default_init_from_checkpoint_fn",
    "find_checkpoint",
    "latest_checkpoint",
    "list_checkpoints",
    "restore_model",
    "save_model",
]
