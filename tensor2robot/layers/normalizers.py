"""Normalisation layers by name."""

from typing import Any

import keras

from tensor2robot.errors import check_choice

_NORMALIZERS = {
    None: lambda: keras.layers.Activation("linear"),
    "layer": lambda: keras.layers.GroupNormalization(groups=1),
    "channels": keras.layers.LayerNormalization,
    "batch": keras.layers.BatchNormalization,
}


def create_normalizer(name: str | None) -> Any:
    """Statistics are over an example ("layer"), one position ("channels") or a "batch"."""
    return _NORMALIZERS[check_choice("normalizer", name, _NORMALIZERS)]()
