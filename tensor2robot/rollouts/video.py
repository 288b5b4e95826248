"""Episodes as one captioned GIF."""

import io
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tensor2robot.policies.mapping import leaves

_MIN_WIDTH, _MAX_WIDTH = 256, 400
_MAX_FRAMES = 120  # For each episode.
_PAUSE_MS, _SHORTEST_MS = 800, 20  # Browsers slow down frames that are shorter still.
_LINE = 15

_log = logging.getLogger(__name__)


class Video:
    """Shows what the environment renders, or else the first picture in its observations.

    Args:
      env: It is rendered if its `render_mode` is "rgb_array". None: only observations are shown.
    """

    def __init__(self, env: Any = None) -> None:
        self._env = env
        self._renders = getattr(env, "render_mode", None) == "rgb_array"
        self._step_ms = 1000 / (getattr(env, "metadata", {}).get("render_fps") or 10)
        self._frames: list[tuple[Image.Image, int]] = []
        self._open: dict[int, Image.Image] = {}
        self._steps, self._stride = 0, 1

    def watch(self, observation: Any) -> None:
        """Adds a step to the open episode. A long one keeps every second step, then fourth, ...

        Args:
          observation: A picture, or a dict that holds one. Not used if the environment renders.
        """
        if (pixels := self._pixels(observation)) is not None:
            if len(self._open) >= _MAX_FRAMES:
                self._stride *= 2
            kept = {step: image for step, image in self._open.items() if step % self._stride == 0}
            self._open = kept | {self._steps: _resized(pixels)}
        self._steps += 1

    def end_episode(self, title: str, result: Mapping[str, Any]) -> None:
        """Captions the open episode's frames, and pauses on the last, which tells the result.

        Args:
          result: The episode's `reward`, and its `success` if that is known.
        """
        verdict = {True: ", success", False: ", failure", None: ""}[result.get("success")]
        for step, image in self._open.items():
            is_last = step == self._steps - 1
            note = f"step {step}"
            if is_last:
                note += f": reward {result['reward']:.3g}{verdict}"
            duration = max(self._step_ms * self._stride, _PAUSE_MS if is_last else _SHORTEST_MS)
            self._frames.append((_captioned(image, [title, note]), round(duration)))
        self._open, self._steps, self._stride = {}, 0, 1

    def encode(self) -> bytes | None:
        """Returns the GIF, or None if there was nothing to see."""
        if not self._frames:
            return None
        (first, *rest), durations = zip(*self._frames, strict=True)
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=list(durations), loop=0)
        return file.getvalue()

    def _pixels(self, observation: Any) -> np.ndarray | None:
        if self._renders:
            try:
                if _is_picture(frame := self._env.render()):
                    return frame
            except Exception as error:  # No display, no GL, no pygame: the scores still stand.
                _log.warning("Cannot render %s: %s", self._env, error)
                self._renders = False
        return next(filter(_is_picture, (leaves(observation) or {"": observation}).values()), None)


def _is_picture(value: Any) -> bool:
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim >= 2
    return is_pixels and value.shape[2:] in ((), (1,), (3,), (4,))


def _resized(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
    width, height = image.size
    if width > _MAX_WIDTH:
        size = _MAX_WIDTH, max(1, height * _MAX_WIDTH // width)
        return image.resize(size, Image.Resampling.LANCZOS)
    scale = -(-_MIN_WIDTH // width)
    return image.resize((width * scale, height * scale), Image.Resampling.NEAREST)


def _captioned(image: Image.Image, lines: list[str]) -> Image.Image:
    frame = Image.new("RGB", (image.width, image.height + len(lines) * _LINE + 6))
    frame.paste(image)
    draw, font = ImageDraw.Draw(frame), ImageFont.load_default()
    for number, line in enumerate(lines):
        draw.text((6, image.height + 4 + number * _LINE), line, "white", font)
    return frame.quantize()
