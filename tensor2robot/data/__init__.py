"""Files to batches and back: readers, input generators and writers, all driven by specs."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.data.abstract_input_generator import AbstractInputGenerator
    from tensor2robot.data.compression import create_compress_fn, create_decompress_fn
    from tensor2robot.data.datasets import infer_specs, read_dataset
    from tensor2robot.data.encoding import encode_example
    from tensor2robot.data.episode_writer import EpisodeWriter
    from tensor2robot.data.episodes import read_episodes
    from tensor2robot.data.generator_input_generator import GeneratorInputGenerator
    from tensor2robot.data.importers.class_folders import import_images
    from tensor2robot.data.importers.lerobot import import_lerobot
    from tensor2robot.data.limits import DataLimits
    from tensor2robot.data.parsing import create_parse_tf_example_fn
    from tensor2robot.data.record_input_generators import (
        DefaultRecordInputGenerator,
        FractionalRecordInputGenerator,
        MultiEvalRecordInputGenerator,
        WeightedRecordInputGenerator,
    )
    from tensor2robot.data.synthetic_input_generators import (
        DefaultConstantInputGenerator,
        DefaultRandomInputGenerator,
    )
    from tensor2robot.data.writers import RecordWriter, TFRecordReplayWriter

__all__ = [
    "AbstractInputGenerator",
    "DataLimits",
    "DefaultConstantInputGenerator",
    "DefaultRandomInputGenerator",
    "DefaultRecordInputGenerator",
    "EpisodeWriter",
    "FractionalRecordInputGenerator",
    "GeneratorInputGenerator",
    "MultiEvalRecordInputGenerator",
    "RecordWriter",
    "TFRecordReplayWriter",
    "WeightedRecordInputGenerator",
    "create_compress_fn",
    "create_decompress_fn",
    "create_parse_tf_example_fn",
    "encode_example",
    "import_images",
    "import_lerobot",
    "infer_specs",
    "read_dataset",
    "read_episodes",
]

__getattr__, __dir__ = lazy_exports(__name__)
