"""`t2r-to-lerobot`: writes recorded episodes as a LeRobot data set, with LeRobot's own writer."""

import argparse
import itertools
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lerobot.datasets import LeRobotDataset
from lerobot.utils.constants import DEFAULT_FEATURES

from tensor2robot.data import load_episodes, read_description
from tensor2robot.errors import ConfigError, DataError, T2RError, check_choice


def write_dataset(
    episodes: str,
    repo_id: str,
    root: str | None = None,
    fps: float | None = None,
    rename: Mapping[str, str] | None = None,
    video: bool = False,
) -> LeRobotDataset:
    """Returns the new data set. If writing fails, none is left."""
    description, recorded = read_description(episodes), load_episodes(episodes)
    rate = description.fps or fps
    if not rate or rate != round(rate) or fps not in (None, rate):
        raise ConfigError(
            f"Expected one whole number of steps a second, found {description.fps} in {episodes} "
            f"and {fps} in --fps. Give --fps where the recording has none."
        )
    if (first := next(recorded, None)) is None:
        raise DataError(f"{episodes}: expected episodes, found none")
    # LeRobot numbers and times the frames itself, and keeps "/" for its own use.
    names = {key: key.replace("/", ".") for key in first.steps if key not in DEFAULT_FEATURES}
    names |= {check_choice("--rename", old, names): new for old, new in (rename or {}).items()}
    if len(set(names.values())) < len(names):
        raise ConfigError(
            f"Expected a name of its own for each stream, found {names}. Use --rename."
        )
    features = {
        name: _describe(first.steps[key][0], description.columns.get(key), video)
        for key, name in names.items()
    }
    dataset = LeRobotDataset.create(repo_id, round(rate), features, root, use_videos=video)
    try:
        for episode in itertools.chain([first], recorded):
            for row in zip(*(episode.steps[key] for key in names), strict=True):
                values = (v.decode() if isinstance(v, bytes) else np.atleast_1d(v) for v in row)
                dataset.add_frame(dict(zip(features, values, strict=True), task=episode.task))
            dataset.save_episode()
        dataset.finalize()
    except BaseException:
        shutil.rmtree(dataset.root)  # LeRobot has made it, and refuses one that exists.
        raise
    return dataset


def _describe(value: Any, columns: Sequence[str] | None, video: bool) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"dtype": "string", "shape": (1,), "names": None}
    if value.dtype == np.uint8 and value.ndim == 3 and value.shape[-1] == 3:
        kind = "video" if video else "image"
        return {"dtype": kind, "shape": value.shape, "names": ["height", "width", "channels"]}
    return {
        "dtype": value.dtype.name,
        "shape": value.shape or (1,),
        "names": columns and [*columns],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="t2r-to-lerobot", description=__doc__)
    add = parser.add_argument
    add("episodes", help="a folder of recorded or imported episodes")
    add("repo_id", help="the new data set's id, such as me/cube; nothing is uploaded")
    add("--root", help="a new folder, in place of the one in LeRobot's cache")
    add("--fps", type=float, help="steps a second, if the recording does not say")
    add("--rename", nargs="+", default=[], metavar="OLD=NEW", help="such as hand=observation.state")
    add("--video", action="store_true", help="store cameras as video, which is smaller but lossy")
    args = parser.parse_args(argv)
    if not all(pair.count("=") == 1 for pair in args.rename):
        parser.error(f"--rename: expected OLD=NEW, found {args.rename}")
    args.rename = dict(pair.split("=") for pair in args.rename)
    try:
        dataset = write_dataset(**vars(args))
    except (T2RError, OSError) as error:
        sys.exit(f"t2r-to-lerobot: error: {error}")
    print(f"Wrote {dataset.num_episodes} episodes to {dataset.root}")
