import json
import pickle
import shutil

import numpy as np
import pytest

from tensor2robot import data
from tensor2robot.bin import t2r
from tests.data.importers.sources import imported, pixels, write_video, write_zarr

FRAMES = np.stack([pixels(seed=seed) for seed in range(8)])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("form", ["folder", "zip", "zipped folder"])
def test_episodes_end_where_the_store_says(tmp_path, version, form, capsys):
    cloud = np.random.default_rng(0).random((8, 64, 3), np.float32)
    source = write_zarr(
        tmp_path / f"cup.zarr{'.zip' * (form == 'zip')}", version, point_cloud=cloud
    )
    if form == "zipped folder":
        source = shutil.make_archive(source, "zip", tmp_path, source.name)
    first, second = imported("zarr", source, tmp_path / "out")
    assert first.task == "cup" and first.steps["action"].tolist() == [[1, -1], [2, -2], [3, -3]]
    np.testing.assert_array_equal(second.steps["point_cloud"], cloud[3:])
    assert "Left out" not in capsys.readouterr().err


def test_float_and_channels_first_frames_become_pictures_but_depth_does_not(tmp_path, capsys):
    first, unit = np.moveaxis(FRAMES, -1, 1), (FRAMES / 255).astype(np.float32)
    cameras = {"img": FRAMES.astype(np.float32), "a": unit, "b": first, "c": first / 255}
    others = {"depth": unit[..., :1], "pointmap": unit, "image_centred": unit - 0.5}
    source = write_zarr(tmp_path / "a.zarr", **cameras, **others)
    steps = imported("zarr", source, tmp_path / "out", "--image_format", "png")[1].steps
    for key, expected in (dict.fromkeys(cameras, FRAMES) | others).items():
        np.testing.assert_array_equal(steps[key], expected[3:], key, strict=True)
    said = capsys.readouterr().err
    assert "b, c: channels moved last" in said and "img: 0 to 255 stored as 8-bit" in said
    exact = imported("zarr", source, tmp_path / "exact", "--exact_floats")[1].steps
    np.testing.assert_array_equal(exact["c"], cameras["c"][3:], strict=True)


def test_umi_frames_in_jpeg_xl_are_decoded(tmp_path):
    codecs = pytest.importorskip("imagecodecs")
    source = write_zarr(tmp_path / "umi.zarr", chunk=1, camera0_rgb=FRAMES)
    folder = source / "data/camera0_rgb"
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": True, "numthreads": 1}
    metadata = json.loads((folder / ".zarray").read_text()) | {"compressor": codec}
    (folder / ".zarray").write_text(json.dumps(metadata))
    for index, frame in enumerate(FRAMES):
        (folder / f"{index}.0.0.0").write_bytes(
            codecs.jpegxl_encode(frame, lossless=True, effort=1)
        )
    steps = imported("zarr", source, tmp_path / "out", "--image_format", "png")[0].steps
    np.testing.assert_array_equal(steps["camera0_rgb"], FRAMES[:3])


class _Trap:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return open, (str(self._path), "w")


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "|O", "filters": [{"id": "pickle"}], "compressor": None},
        {"compressor": {"id": "pickle"}},
    ],
)
def test_nothing_is_unpickled(tmp_path, change, capsys):
    source = write_zarr(tmp_path / "a.zarr", chunk=8, info=np.arange(8))
    metadata = json.loads((source / "data/info/.zarray").read_text()) | change
    (source / "data/info/.zarray").write_text(json.dumps(metadata))
    (source / "data/info/0").write_bytes(pickle.dumps(_Trap(tmp_path / "opened")))
    assert list(imported("zarr", source, tmp_path / "out")[0].steps) == ["action"]
    assert "never unpickled" in capsys.readouterr().err and not (tmp_path / "opened").exists()


@pytest.mark.filterwarnings("ignore:The data type")
def test_text_gives_the_task(tmp_path):
    source = write_zarr(tmp_path / "a.zarr", 3, instruction=np.array(["öffnen"] * 3 + ["zu"] * 5))
    assert [episode.task for episode in imported("zarr", source, tmp_path / "out")] == [
        "öffnen",
        "zu",
    ]


@pytest.mark.parametrize(("version", "chunk"), [(2, "3.0"), (3, "c/3/0")])
def test_an_absent_chunk_is_noticed(tmp_path, version, chunk, capsys):
    source = write_zarr(tmp_path / "a.zarr", version)
    (source / "data/action" / chunk).unlink()
    assert len(imported("zarr", source, tmp_path / "out")) == 1
    assert "give --fill_absent_chunks): episode 1\n" in capsys.readouterr().err
    filled = imported("zarr", source, tmp_path / "filled", "--fill_absent_chunks")[1]
    assert filled.steps["action"][:, 0].tolist() == [4, 5, 6, 0, 0]


def test_ends_that_do_not_fit_the_rows_are_noticed(tmp_path, capsys):
    source = write_zarr(tmp_path / "a.zarr", ends=(3, 3, 7, 12))
    assert [len(e.steps["action"]) for e in imported("zarr", source, tmp_path / "out")] == [3, 4]
    said = capsys.readouterr().err
    assert "(no steps): episode 1" in said and "before the episode does): episode 3" in said
    source = write_zarr(tmp_path / "b.zarr", ends=(5, 3))
    assert t2r.run(["import", "zarr", str(source), "--out", str(tmp_path / "b")]) == 1
    assert "expected numbers that ascend" in capsys.readouterr().err


def test_stores_of_one_name_are_different_tasks(tmp_path):
    for name in ("cup/replay_buffer", "towel/replay_buffer", "a/day/run", "b/day/run"):
        write_zarr(tmp_path / "in" / f"{name}.zarr")
    tasks = {episode.task for episode in imported("zarr", tmp_path / "in", tmp_path / "out")}
    assert tasks == {"cup", "towel", "a/day/run", "b/day/run"}


def test_diffusion_policys_real_robot_has_videos_beside_its_store(tmp_path):
    write_zarr(tmp_path / "in/replay_buffer.zarr", timestamp=1.7e9 + np.arange(8) / 5)
    for number in range(2):
        write_video(tmp_path / f"in/videos/{number}/1.mp4", range(100 * number, 240, 10))
    episodes = imported("zarr", tmp_path / "in", tmp_path / "out")
    levels = [episode.steps["camera_1"].mean((1, 2, 3)) for episode in episodes]
    np.testing.assert_allclose(np.concatenate(levels), [0, 20, 40, *range(100, 200, 20)], atol=4)
    assert data.read_description(tmp_path / "out").fps == 5
