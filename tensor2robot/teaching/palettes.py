"""Starting a trained model's `ColorParts` from its own data's colours."""

from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.data import load_episodes
from tensor2robot.errors import ConfigError
from tensor2robot.layers import ColorParts

_FRAMES_PER_EPISODE = 4


@gin.configurable
def fit_color_parts(model: Any, episodes: PathLike | Sequence[PathLike] = gin.REQUIRED) -> None:
    """An `init_from_checkpoint_fn` that finds each camera's palettes in recorded episodes."""
    model = getattr(model, "base_model", model)
    towers = {k: v for k, v in model.network.get("towers", {}).items() if isinstance(v, ColorParts)}
    if not towers:
        raise ConfigError("fit_color_parts: expected a model whose image_encoder is ColorParts")
    specs, random = model.get_feature_specification("train"), np.random.default_rng(0)
    frames: dict[str, list[np.ndarray]] = {key: [] for key in towers}
    for episode in load_episodes(episodes):
        for key, own in frames.items():
            own.append(random.choice(episode.steps[specs[key].name or key], _FRAMES_PER_EPISODE))
    for key, tower in towers.items():
        tower.fit(np.concatenate(frames[key]) / np.float32(255))
