import json
import pickle
import shutil

import numpy as np
import pytest

from tensor2robot import data
from tests.data.importers.sources import RED, imported, pixels, write_aloha, write_robomimic

h5py = pytest.importorskip("h5py")


@pytest.fixture
def lift(tmp_path):
    return write_robomimic(tmp_path / "lift.hdf5", count=3)


def test_robomimic_comes_in_numeric_order_with_its_masks_as_splits(tmp_path, capsys):
    source, out = write_robomimic(tmp_path / "lift.hdf5"), tmp_path / "out"
    episodes = imported("hdf5", source, out, "--image_format", "png")
    assert [episode.steps["actions"][0, 0] for episode in episodes] == list(range(12))
    assert {episode.task for episode in episodes} == {"Lift"}
    assert set(episodes[0].steps) == {
        "actions",
        "dones",
        "obs/agentview_image",
        "obs/robot0_eef_pos",
    }
    np.testing.assert_array_equal(episodes[3].steps["obs/agentview_image"][4], pixels(seed=4))
    assert [e.steps["actions"][0, 0] for e in data.load_episodes(f"{out}:valid")] == [0, 5, 10]
    assert len(imported("hdf5", source, tmp_path / "train", "--split", "train")) == 9
    assert json.loads((out / "t2r_dataset.json").read_text())["fps"] == 20
    assert "Left out" not in capsys.readouterr().err


def test_instructions_come_from_attributes(lift, tmp_path):
    with h5py.File(lift, "a") as file:  # As LIBERO and RoboCasa give them.
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": '"open it"'})
        file["data/demo_1"].attrs["ep_meta"] = json.dumps({"lang": 'type "ok"', "layout_id": 3})
    tasks = [episode.task for episode in imported("hdf5", lift, tmp_path / "out")]
    assert tasks == ["open it", 'type "ok"', "open it"]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_aloha_frames_have_their_true_colours(tmp_path, is_compressed):
    source = write_aloha(tmp_path / "wipe wine", (10, 9), is_compressed)
    episodes = imported("hdf5", source, tmp_path / "out")
    assert [(e.task, e.steps["action"][0, 0]) for e in episodes] == [
        ("wipe wine", 9),
        ("wipe wine", 10),
    ]
    np.testing.assert_allclose(episodes[0].steps["observations/images/cam_high"][3], RED, atol=4)
    assert "compress_len" not in episodes[0].steps


def test_compressed_frames_can_keep_their_bytes_less_the_padding(tmp_path):
    source, out = write_aloha(tmp_path / "source"), tmp_path / "out"
    imported("hdf5", source, out, "--no-swap_red_blue")
    frame = next(data.load_episodes(out, decode_images=False)).steps[
        "observations/images/cam_high"
    ][0]
    with h5py.File(source / "episode_0.hdf5") as file:
        assert frame == file["observations/images/cam_high"][0, :-37].tobytes()


def test_missing_empty_and_copied_files_are_named(tmp_path, capsys):
    source = write_aloha(tmp_path / "source", (0, 1, 3))
    shutil.copy(source / "episode_0.hdf5", source / "episode_0 (1).hdf5")
    shutil.copy(source / "episode_1.hdf5", source / "episode_4.hdf5")
    (source / "episode_5.hdf5").write_bytes(b"")
    assert [e.steps["action"][0, 0] for e in imported("hdf5", source, tmp_path / "out")] == [
        0,
        1,
        3,
    ]
    said = capsys.readouterr().err
    assert "a copy of episode_0.hdf5" in said and "skips episode_2.hdf5" in said
    assert "left out episode_5.hdf5" in said and "a copy of episode_1.hdf5" in said


def test_nothing_outside_the_file_is_read_and_nothing_is_unpickled(lift, tmp_path, capsys):
    other = write_robomimic(tmp_path / "other.hdf5", count=1)
    (tmp_path / "bytes").write_bytes(b"ab")
    with h5py.File(lift, "a") as file:
        demo = file["data/demo_0"]
        file["data/demo_3"] = h5py.ExternalLink(str(other), "data/demo_0")
        demo["linked"] = h5py.SoftLink("/data/demo_3/actions")
        demo.create_dataset("outside", (2,), np.uint8, external=[(str(tmp_path / "bytes"), 0, 2)])
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource(str(other), "data/demo_0/dones", (2,))
        demo.create_virtual_dataset("virtual", layout)
        demo["pickled"] = np.void(pickle.dumps(print))
        demo["obs/loop"] = demo
    episodes = imported("hdf5", lift, tmp_path / "out")
    assert len(episodes) == 3 and len(episodes[0].steps) == 4
    said = capsys.readouterr().err
    assert all(name in said for name in ("demo_3", "linked", "outside", "virtual", "pickled"))


def test_streams_that_do_not_fit_are_left_out_by_name(lift, tmp_path, capsys):
    with h5py.File(lift, "a") as file:
        for n, demo in enumerate(file["data"].values()):
            demo["after"], demo["audio"] = np.arange(n + 3, dtype=">i2"), np.zeros(99)
            demo["states"], demo["success"] = np.ones((n + 2, 5 + n // 2)), bool(n)
    steps = imported("hdf5", lift, tmp_path / "out")[1].steps
    assert steps["after"].tolist() == [0, 1, 2] and steps["success"].all() and "audio" not in steps
    said = capsys.readouterr().err
    assert "no audio (it does not have a row for each step)" in said and "last row of after" in said
    assert "found float64[4,6]): episode demo_2" in said


@pytest.mark.parametrize(
    "marks", [{"episode_ends": [2, 5]}, {"terminals": [0, 1, 0, 0, 0], "timeouts": [0] * 5}]
)
def test_episodes_in_a_row_are_cut_apart(tmp_path, marks):
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file.update(actions=np.arange(5), **marks)
    episodes = imported("hdf5", tmp_path / "flat.h5", tmp_path / "out")
    assert [episode.steps["actions"].tolist() for episode in episodes] == [[0, 1], [2, 3, 4]]


def test_groups_with_actions_are_episodes_whatever_their_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data/monday/actions"], file["data/tuesday/actions"] = [1, 2], [3]
    episodes = imported("hdf5", tmp_path / "a.h5", tmp_path / "out")
    assert [episode.steps["actions"].tolist() for episode in episodes] == [[1, 2], [3]]


@pytest.mark.parametrize("is_late", [True, False])
def test_libero_observations_go_with_the_action_that_followed_them(tmp_path, is_late):
    joints = np.arange(6.0)[:, None] * [1, 2]  # Before action n, they are [n, 2 n].
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_group("data").attrs["bddl_file_name"] = "open.bddl"
        file["data/demo_0/actions"] = np.arange(5.0)
        file["data/demo_0/states"] = np.hstack([np.zeros((5, 1)), joints[:-1]])
        file["data/demo_0/obs/joint_states"] = joints[1:] if is_late else joints[:-1]
    (episode,) = imported("hdf5", tmp_path / "a.hdf5", tmp_path / "out")
    expected = list(range(is_late, 5))
    assert episode.steps["actions"].tolist() == episode.steps["states"][:, 1].tolist() == expected
    assert episode.steps["obs/joint_states"][:, 0].tolist() == expected


def test_only_alohas_own_mark_swaps_colours(tmp_path):
    source = write_aloha(tmp_path / "source", [0])
    with h5py.File(source / "episode_0.hdf5", "a") as file:
        del file["compress_len"], file.attrs["compress"]
    frames = imported("hdf5", source, tmp_path / "out")[0].steps["observations/images/cam_high"]
    np.testing.assert_allclose(frames[0], RED[..., ::-1], atol=4)
