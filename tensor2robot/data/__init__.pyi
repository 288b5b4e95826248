from .arrays import RecordedEpisode, load_episodes, read_description, read_episodes
from .encoding import encode_example
from .episode_writer import EpisodeWriter
from .images import create_compress_fn, create_decompress_fn
from .importers.importing import import_images, import_lerobot
from .input_generators import (
    AbstractInputGenerator,
    DefaultConstantInputGenerator,
    DefaultRandomInputGenerator,
    GeneratorInputGenerator,
)
from .parsing import create_parse_tf_example_fn
from .record_input_generators import (
    DefaultRecordInputGenerator,
    FractionalRecordInputGenerator,
    MultiEvalRecordInputGenerator,
    WeightedRecordInputGenerator,
    infer_specs,
    read_dataset,
)
from .storage import DataLimits
from .writers import RecordWriter, TFRecordReplayWriter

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
    "RecordedEpisode",
    "TFRecordReplayWriter",
    "WeightedRecordInputGenerator",
    "create_compress_fn",
    "create_decompress_fn",
    "create_parse_tf_example_fn",
    "encode_example",
    "import_images",
    "import_lerobot",
    "infer_specs",
    "load_episodes",
    "read_dataset",
    "read_description",
    "read_episodes",
]
