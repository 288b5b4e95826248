"""Writes the fixtures in this folder: `python test_data/generate.py [FOLDER]`.

reach.tfrecord   256 Examples: `joints` [3], and `action` [2] = joints @ REACH_WEIGHTS.
camera.tfrecord  32 Examples: `image`, a 32×32 JPEG of a red square, and its `position` [2].
episodes/        3 tasks × 3 episodes of 4 to 8 steps: `joints` [3], `camera` (a 16×16 JPEG), and
                 `action` [2] = joints @ REACH_WEIGHTS + the task's offset.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from tensor2robot.data import EpisodeWriter, RecordWriter
from tensor2robot.specs import ExtendedTensorSpec

REACH_WEIGHTS = np.array([[1.0, 0.0], [0.5, -1.0], [0.0, 0.5]])
TASK_OFFSETS = {"left": (-0.5, 0.0), "right": (0.5, 0.0), "up": (0.0, 0.5)}


def draw_square(position: np.ndarray, size: int) -> np.ndarray:
    """A grey picture with a red square at (x, y), each from -1 to 1."""
    side = size // 4
    column, row = np.rint((position + 1) / 2 * (size - side)).astype(int)
    image = np.full((size, size, 3), 96, np.uint8)
    image[row : row + side, column : column + side] = (255, 0, 0)
    return image


def generate(folder: Path) -> None:
    random = np.random.default_rng(0)
    specs = {"joints": ExtendedTensorSpec(3, "float32"), "action": ExtendedTensorSpec(2, "float32")}
    with RecordWriter(folder / "reach.tfrecord", specs) as writer:
        for joints in random.uniform(-1, 1, (256, 3)):
            writer.write({"joints": joints, "action": joints @ REACH_WEIGHTS})

    specs = {
        "image": ExtendedTensorSpec((32, 32, 3), "uint8", data_format="jpeg"),
        "position": ExtendedTensorSpec(2, "float32"),
    }
    with RecordWriter(folder / "camera.tfrecord", specs) as writer:
        for position in random.uniform(-1, 1, (32, 2)):
            writer.write({"image": draw_square(position, 32), "position": position})

    shutil.rmtree(folder / "episodes", ignore_errors=True)
    with EpisodeWriter(folder / "episodes") as episodes:
        for task, offset in TASK_OFFSETS.items():
            for length in (4, 6, 8):
                episodes.start_episode(task)
                for joints in random.uniform(-1, 1, (length, 3)):
                    camera, action = draw_square(joints[:2], 16), joints @ REACH_WEIGHTS + offset
                    episodes.add_step({"joints": joints, "camera": camera, "action": action})
                episodes.end_episode()


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
