"""Files that other people made hold the values that their notes give."""

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.data.inspection import inspect_dataset
from tensor2robot.specs import ExtendedTensorSpec as Spec


def everything(path, specs=None):
    (batch,) = data.read_dataset(path, specs, batch_size=10_000).as_numpy_iterator()
    return batch


def test_pose_records_of_the_tf1_library(samples):
    batch = everything(samples / "tf1_library")
    assert batch["state/image"].shape == (100, 64, 64, 3)
    assert batch["pose"].shape == batch["target_pose"].shape == (100, 2)
    assert batch["reward"].sum() == pytest.approx(-82.6366, abs=1e-3)


def test_an_export_of_the_tf1_library_is_described(samples, capsys):
    assert t2r.run(["inspect", str(samples / "tf1_library" / "mock_exported_savedmodel")]) == 0
    assert "global step: 1100" in capsys.readouterr().out


def test_door_demonstrations(samples):
    specs = data.infer_specs(samples / "d4rl_door")
    specs.step_type = Spec((), tf.int32, data_format="raw")
    batch = everything(samples / "d4rl_door", specs)
    assert (batch["observation"].shape, batch["action"].shape) == ((1700, 39), (1700, 28))
    assert set(batch["step_type"]) == {0, 1, 2}


def test_gzip_tables_with_keys_that_have_no_value(samples):
    shards = sorted((samples / "tfx" / "taxi").iterdir())
    assert [inspect_dataset(shard)["records"] for shard in shards] == [424, 425]
    assert everything(shards)["fare"].shape == (849, 1)
    assert {len(values) for values in everything(samples / "tfx" / "penguin").values()} == {234}
    tract = {"pickup_census_tract": Spec(1, tf.int64, varlen_default_value=-1)}
    assert everything(shards[0], tract)["pickup_census_tract"].tolist() == [[-1]] * 424


def test_bridge(samples):
    path = samples / "bridge_dataset"
    specs = data.infer_specs(path)
    assert [specs[f"observation/image_{n}"].shape for n in range(4)] == [(64, 64, 3)] * 4
    keys = ("action", "is_last", "language_instruction", "observation/image_0", "observation/state")
    train = everything(path, {key: specs[key] for key in keys})
    assert train["observation/image_0"].shape == (25, 10, 64, 64, 3)
    assert train["action"].shape == train["observation/state"].shape == (25, 10, 7)
    assert not train["is_last"].any() and b"put carrot on plate" in train["language_instruction"]
    val = everything(f"{path}:val", {"action": specs.action})["action"]
    assert not np.array_equal(val, train["action"])
    assert sorted(val.tolist()) == sorted(train["action"].tolist())


def test_lerobot_v3_without_its_video(samples, tmp_path, caplog):
    pytest.importorskip("pyarrow")
    assert data.import_lerobot(samples / "lerobot_v3", tmp_path) == 3
    report = inspect_dataset(tmp_path)
    assert report["steps"] == 899 and report["tasks"] == {"place the apple in the plate": 3}
    assert report["keys"]["action"]["shape"] == report["keys"]["observation.state"]["shape"] == [19]
    assert "no observation.image (the video is missing): episodes 0-2" in caplog.text


@pytest.mark.slow
def test_a_partial_lerobot_v21_with_av1_video(samples, tmp_path, caplog):
    pytest.importorskip("av")
    assert data.import_lerobot(samples / "lerobot_v21", tmp_path, size=(48, 64)) == 3
    episodes = list(data.read_episodes(tmp_path).as_numpy_iterator())
    assert [episode["action"].shape for episode in episodes] == [(479, 26), (393, 26), (343, 26)]
    assert [e["observation.images.cam_high"].any() for e in episodes] == [False, False, True]
    assert "no data: episodes 3-99" in caplog.text and "missing): episodes 0-1" in caplog.text


@pytest.mark.slow
def test_omniglot(samples, tmp_path):
    assert data.import_images(samples / "omniglot" / "omniglot_png.tar.gz", tmp_path) == 32_460
    labels = []
    for batch in data.read_dataset(tmp_path, batch_size=1000).as_numpy_iterator():
        assert batch["image"].shape[1:] == (105, 105, 1)
        labels += batch["label"].tolist()
    assert np.bincount(labels).tolist() == [20] * 1623
