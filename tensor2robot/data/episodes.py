"""Whole episodes, ours or RLDS's, as a `tf.data.Dataset`."""

import importlib.util
from typing import TYPE_CHECKING, Any

from tensor2robot.data.arrays import load_episodes, open_episodes
from tensor2robot.data.schema import TASK
from tensor2robot.data.sources import Patterns
from tensor2robot.data.storage import STRINGS
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.struct import TensorSpecStruct

if TYPE_CHECKING:
    import tensorflow as tf


def read_episodes(
    path: Patterns,
    step_spec: Any = None,
    decode_images: bool = True,
    *,
    skip_bad_records: bool = False,
) -> "tf.data.Dataset":
    """Returns each episode in order, as a flat struct of [T, ...] tensors.

    If the data names its tasks, the struct also has the scalar `task`. For RLDS that is the first
    step's instruction. Where TensorFlow is not installed, the result is an iterator over the same
    structs, of NumPy arrays; `load_episodes` gives NumPy everywhere.

    Args:
      path: As for `read_dataset`.
      step_spec: The specs of one step. None reads every key. A key that has one value for the
        whole episode is repeated for each step.
      decode_images: False leaves images as encoded strings.
      skip_bad_records: As for `read_dataset`.

    Raises:
      DataError: If the data is missing or damaged, is not episodes, or does not match the specs.
    """
    schema, specs = open_episodes(path, step_spec)
    name = None if TASK in specs else schema.task_key
    if importlib.util.find_spec("tensorflow") is None:
        episodes = load_episodes(path, step_spec, decode_images, skip_bad_records=skip_bad_records)
        return (_sorted(e.steps | ({TASK: e.task.encode()} if name else {})) for e in episodes)

    from tensor2robot.data import diagnosis, parsing, reader, streams

    episode_reader = reader.EpisodeReader(schema, specs)
    episode_reader.check(skip_bad_records)

    @streams.plain
    def read(record: "tf.Tensor") -> TensorSpecStruct:
        episode = episode_reader.parse_episode(record)
        if name:
            first = {TASK: ArraySpec((1,), STRINGS, name, varlen_default_value="")}
            episode[TASK] = parsing.parse_records(record[None], first)[0][TASK][0, 0]
        return _sorted(parsing.decode(episode, specs) if decode_images else episode)

    return diagnosis.ExplainedDataset(
        episode_reader.records().map(read), episode_reader.first_fault
    )


def _sorted(episode: dict[str, Any]) -> TensorSpecStruct:
    return TensorSpecStruct((key, episode[key]) for key in sorted(episode))
