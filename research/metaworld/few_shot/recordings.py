"""The expert's episodes of the training kinds, recorded once and kept in a folder."""

import io
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
import numpy as np

from tensor2robot._internal import fs
from tensor2robot.research import experiment
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.scene import Episode, FewShotEnv

_STRAY_NOISE = 0.5
_HORIZON = 250  # The expert rarely recovers later than this.
_FORMAT_VERSION = 1


class Recording(NamedTuple):
    """One kind's episodes.

    Attributes:
      demos: Successful, and recorded as those of a new kind are.
      strays: With far more noise. They show the states that a policy reaches by its own mistakes.
      frames: The pictures of each of both, if the environment took any.
    """

    demos: list[Episode]
    strays: list[Episode]
    frames: list[np.ndarray]


@gin.configurable
def record_kinds(
    kinds: Sequence[str],
    folder: Path,
    make_env: Callable[[str, int], FewShotEnv] = FewShotEnv,
    demos: int = 20,
    strays: int = 12,
) -> list[Recording]:
    """Reads each kind's recording, or makes it. The same ones serve every training seed.

    Args:
      kinds: To record.
      folder: Keeps the recordings.
      make_env: Takes a kind and a horizon.
      demos: How many demonstrations each kind gets.
      strays: How many noisier episodes.

    Returns:
      One recording for each kind.
    """
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for index in experiment.progress(len(kinds), "Collecting demonstrations"):
        if not (path := folder / f"{kinds[index]}-{demos}-{strays}.npz").exists():
            _record(path, make_env(kinds[index], _HORIZON), kinds[index], demos, strays)
        with np.load(path) as file:
            arrays = [file[name] for name in Episode._fields]
            spans = itertools.pairwise([0, *file["ends"]])
            episodes = [Episode(*(a[start:end] for a in arrays)) for start, end in spans]
            frames = [file[name] for n in range(len(episodes)) if (name := f"frames_{n}") in file]
        found.append(Recording(episodes[:demos], episodes[demos:], frames))
    return found


def _record(path: Path, env: FewShotEnv, kind: str, demos: int, strays: int) -> None:
    number, episodes = scene.all_kinds().index(kind), []
    frames: dict[str, Any] = {}
    for n in range(demos + strays):
        if n < demos:
            episodes.append(scene.successful(env, 0, "train", number, 0, n))
        else:
            seed = experiment.seed_of(0, "train", number, 1, n - demos)
            episodes.append(scene.demonstrate(env, seed, _STRAY_NOISE)[0])
        frames |= {f"frames_{n}": np.array(env.frames)} if env.frames else {}
    ends, file = np.cumsum([len(episode.states) for episode in episodes]), io.BytesIO()
    arrays = scene.joined(episodes)._asdict() | frames
    np.savez(file, format_version=_FORMAT_VERSION, ends=ends, **arrays)
    fs.write_bytes(path, file.getvalue())
