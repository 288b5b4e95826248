"""Copies of a camera's frames as another day might show them, and a filter that ignores that."""

import io

import numpy as np
from PIL import Image

_DISTRUST = 10  # How many times over a copy's changes count against a direction.


def relight(frame: np.ndarray, shares: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An 8-bit frame in other light, with stray patches, sensor noise and compression.

    `shares` are its pixels' [height, width, parts] shares in the surfaces, which a moved lamp
    lights each in its own way.
    """
    height, width, channels = frame.shape
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    slope = random.normal(0, 0.08) * x + random.normal(0, 0.08) * y
    surfaces = random.normal(0, 0.1, (shares.shape[-1], 1 + channels))
    logs = random.normal(0, 0.2) + random.normal(0, 0.08, channels) + slope[..., None]
    logs += shares @ (surfaces[:, :1] + surfaces[:, 1:] / 2)
    pixels = 255 * (frame / 255) ** np.exp(random.normal(0, 0.08)) * np.exp(logs)
    for _ in range(random.poisson(0.5)):
        (across, down), size = random.uniform(-1, 1, 2), random.uniform(0.03, 0.15)
        pixels[np.maximum(abs(x - across), abs(y - down)) < size] = random.uniform(0, 255, channels)
    pixels += random.normal(0, random.uniform(0, 6), frame.shape)
    copy = np.clip(np.rint(pixels), 0, 255).astype(np.uint8)
    if random.random() < 0.5:
        quality = int(random.integers(60, 96))
        Image.fromarray(copy.squeeze()).save(file := io.BytesIO(), "JPEG", quality=quality)
        copy = np.asarray(Image.open(file)).reshape(frame.shape)
    return copy


def find_filter(parts: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The Wiener filter that keeps how [samples, size] `parts` vary, and drops their `changes`.

    It mixes the columns, so where a lamp moves pixels from one part to another, their sum stays.
    """
    offsets = parts - parts.mean(0)
    signal, noise = offsets.T @ offsets / len(parts), changes.T @ changes / len(changes)
    noise = 0.9 * noise + np.diag(0.1 * np.diag(noise) + 1e-9)
    return np.linalg.solve(signal + _DISTRUST * noise, signal)
