"""RLDS folders are read as RLDS and TensorFlow Datasets specify them."""

import json
import zlib

import numpy as np
import pytest

from tensor2robot import data
from tensor2robot.errors import DataError
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.specs import EpisodeWindow
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.data.records import column, encoded, example, write

TRAIN = "arm-train.tfrecord-00000-of-00001"


def described(kind, dtype, *sizes, **fields):
    return {kind: {"dtype": dtype, "shape": {"dimensions": [str(n) for n in sizes]}, **fields}}


def make(folder, shards, steps=None, splits=None):
    """`shards` has, under each file's name, its episodes: dicts of flat lists, or their `n`s."""
    steps = {"featuresDict": {"features": steps or {"n": described("tensor", "int64")}}}
    features = {"featuresDict": {"features": {"steps": {"sequence": {"feature": steps}}}}}
    (folder / "features.json").write_text(json.dumps(features))
    if splits is not None:
        (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": splits}))
    for name, episodes in shards.items():
        (folder / name).parent.mkdir(exist_ok=True)
        episodes = [e if isinstance(e, dict) else {"n": [e]} for e in episodes]
        write(folder / name, [example(**{f"steps/{k}": v for k, v in e.items()}) for e in episodes])
    return folder


def numbers(path):
    return [episode.steps["n"].item() for episode in data.load_episodes(path)]


@pytest.mark.both_engines
def test_the_last_steps_action_is_no_label(tmp_path):
    kinds = {"action": "float32", "n": "int64", "is_last": "bool"}
    episodes = [
        {"action": [5.0, 6.0, 0.0], "n": [1, 2, 3], "is_last": [0, 0, 1]},
        {"action": [7.0], "n": [4], "is_last": [0]},
    ]
    make(tmp_path, {TRAIN: episodes}, {k: described("tensor", v) for k, v in kinds.items()})
    n, action = {"n": Spec((), "int64")}, {"action": Spec((), "float32")}
    chunks = {"action": Spec(2, "float32"), "chunk_mask": Spec(2, "float32")}
    window = EpisodeWindow(chunk=2)
    ((_, labels),) = data.read_dataset(tmp_path, n, chunks, episode_window=window)
    assert labels.action.numpy().tolist() == [[5, 6], [6, 6], [7, 7]]
    assert labels.chunk_mask.numpy().tolist() == [[1, 1], [1, 0], [1, 0]]
    (batch,) = data.read_dataset(tmp_path, {"action": Spec((), "float32", is_sequence=True)})
    assert batch.action.numpy().tolist() == [[5, 6], [7, 0]]
    assert batch.action_length.numpy().tolist() == [2, 1]
    task = TaskDataset(tmp_path, None).read(TRAIN, n, action)
    assert [features.n.tolist() for features, _ in task] == [[1, 2], [4]]
    assert [e.steps["n"].tolist() for e in data.load_episodes(tmp_path, n | action)] == [
        [1, 2],
        [4],
    ]
    for specs in (n, None):  # With no action, or with the flag, the final observation stays.
        assert next(data.load_episodes(tmp_path, specs)).steps["n"].tolist() == [1, 2, 3]


@pytest.mark.both_engines
def test_depth_keeps_its_values_however_it_is_stored(tmp_path):
    metres = np.random.default_rng(0).uniform(0.1, 70, (2, 4, 6, 1)).astype(np.float32)
    millimetres = (metres * 900).astype(np.uint16)
    bit_cast = [encoded(frame.view(np.uint8)) for frame in metres]
    streams = {
        "float": (described("image", "float32", 4, 6, 1), bit_cast, metres),
        "unsized": (described("image", "float32", -1, -1, 1), bit_cast, metres),
        "png": (
            described("image", "uint16", 4, 6, 1),
            [encoded(f[..., 0]) for f in millimetres],
            millimetres,
        ),
        "list": (described("tensor", "uint16", 4, 6, 1), millimetres.ravel().tolist(), millimetres),
        "zlib": (
            described("tensor", "float32", 4, 6, 1, encoding="ZLIB"),
            [zlib.compress(f.tobytes()) for f in metres],
            metres,
        ),
    }
    nodes, values, expected = ({k: v[i] for k, v in streams.items()} for i in range(3))
    make(tmp_path, {TRAIN: [values]}, nodes)
    (graph,), (loaded,) = data.read_episodes(tmp_path), data.load_episodes(tmp_path)
    for key, depth in expected.items():
        for found in (graph[key].numpy(), loaded.steps[key]):
            assert found.dtype == depth.dtype and np.array_equal(found, depth), key
    assert (
        column(data.read_dataset(tmp_path, {"float": Spec((4, 6), "float32")}), "float")
        == metres[..., 0].tolist()
    )
    with pytest.raises(DataError, match="found a float32 image"):
        data.read_dataset(tmp_path, {"float": Spec((4, 6, 1), "uint8", data_format="png")})


def test_every_naming_of_shards_reads(tmp_path):
    shards = {
        "arm-train.tfrecord-00000": [1],
        "arm-train.tfrecord-00001": [2],
        "._arm-train.tfrecord-00001": [99],
        "arm-held-out-train.tfrecord-00000-of-00001": [3],
        "arm-test.tfrecord": [4],
        "val/data.tfrecord-00000": [5],
    }
    template = "{SPLIT}/data.{FILEFORMAT}-{SHARD_INDEX}"
    make(tmp_path, shards, splits=[{"name": "val", "filepathTemplate": template}])
    found = [numbers(f"{tmp_path}{split}") for split in ("", ":held-out-train", ":test", ":val")]
    assert found == [[1, 2], [3], [4], [5]]
    (tmp_path / "dataset_info.json").unlink()
    assert numbers(tmp_path) == [1, 2]


def test_one_split_never_stands_in_for_another(tmp_path, caplog):
    make(tmp_path, {"arm-val.tfrecord-00000-of-00001": [1]}, splits=[{"name": "train"}])
    with pytest.raises(DataError, match=r"no shard of its split 'train'; it has \['val'\]"):
        numbers(tmp_path)
    (tmp_path / "dataset_info.json").unlink()
    assert numbers(tmp_path) == [1] and "reading 'val', its only one" in caplog.text
    make(tmp_path, {TRAIN: [2]})
    with pytest.raises(DataError, match="mixes the splits"):
        numbers(tmp_path / "*.tfrecord*")
    assert numbers([f"{tmp_path}:train", f"{tmp_path}:val"]) == [2, 1]


@pytest.mark.parametrize(
    ("shards", "read", "words"),
    [
        ({"00000": [1, 2]}, None, "has 1 of its 2 shards"),
        ({"00000-of-00002": [1, 2], "00001-of-00002": []}, None, "expected the 1 records"),
        ({"00000-of-00002": [1], "00001-of-00002": [3]}, None, "expected the 2 records"),
        (
            {"00000-of-00002": [1, 2], "00001-of-00002": [3], "00000-of-00001": [9]},
            [1, 2, 3],
            "passing over what is no shard",
        ),
    ],
)
def test_missing_empty_short_and_stale_shards_are_noticed(tmp_path, caplog, shards, read, words):
    shards = {f"arm-train.tfrecord-{name}": episodes for name, episodes in shards.items()}
    make(tmp_path, shards, splits=[{"name": "train", "shardLengths": ["2", "1"]}])
    if read:
        assert numbers(tmp_path) == read and words in caplog.text
    else:
        with pytest.raises(DataError, match=words):
            numbers(tmp_path)
