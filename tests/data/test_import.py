import codecs
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.data.framing import verified_records
from tensor2robot.data.importers import destination
from tensor2robot.data.messages import to_message
from tensor2robot.data.sources import find_record_files
from tensor2robot.errors import DataError
from tests.data.records import encoded, pixels

IMAGES = {"b/1.png": 0, "a/ü x/2.PNG": 1, "a/ü x/1.png": 2}
LENGTHS = (3, 5)


def messages(folder):
    return [to_message(r) for file in find_record_files(folder) for r in verified_records(file)]


@pytest.fixture
def classes(tmp_path):
    root = tmp_path / "my classes"
    for name, seed in {**IMAGES, "__MACOSX/b/._1.png": 3, "cover.png": 4}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(pixels(seed=seed)))
    (root / "b" / "notes.txt").write_text("Not an image")
    return root


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_images_keep_their_bytes_and_get_sorted_labels(classes, tmp_path, archive, monkeypatch):
    monkeypatch.setattr(destination, "_SHARD_BYTES", 1000)
    source = shutil.make_archive(tmp_path / "all", archive, classes) if archive else classes
    assert t2r.run(["import", "images", str(source), "--out", str(tmp_path / "out")]) == 0
    features = [message.context.feature for message in messages(tmp_path / "out")]
    found = {
        f["image"].bytes_list.value[0]: (*f["class"].bytes_list.value, *f["label"].int64_list.value)
        for f in features
    }
    first, second = ("a/ü x".encode(), 0), (b"b", 1)
    assert found == {encoded(pixels(seed=n)): first if n else second for n in range(3)}
    assert len(find_record_files(tmp_path / "out")) == 2


def test_images_are_resized_with_lanczos(classes, tmp_path):
    assert data.import_images(classes, tmp_path / "out", size=(4, 6), mode="L") == 3
    (batch,) = data.read_dataset(tmp_path / "out").as_numpy_iterator()
    expected = Image.fromarray(pixels()).convert("L").resize((6, 4), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(batch["image"][-1, ..., 0], expected)
    assert batch["label"].tolist() == [0, 0, 1]


def test_an_import_never_overwrites(classes):
    with pytest.raises(DataError, match="never overwrites"):
        data.import_images(classes, classes / "b")
    assert sorted(path.name for path in (classes / "b").iterdir()) == ["1.png", "notes.txt"]


def test_bad_images_are_named_and_leave_no_output(classes, tmp_path):
    out, odd = tmp_path / "out", classes / "b" / "odd.png"
    odd.write_bytes(encoded(pixels(5, 5)))
    with pytest.raises(DataError, match=r"b/odd\.png: expected 12×16.*found 5×5.*--size"):
        data.import_images(classes, out)
    odd.write_bytes(encoded(pixels())[:100])
    with pytest.raises(DataError, match=r"b/odd\.png: .*truncated"):
        data.import_images(classes, out)
    with pytest.raises(DataError, match="whole zip or tar"):
        data.import_images(odd, out)
    assert not out.exists()
    assert data.import_images(classes, out, skip_bad_images=True) == 3


def write_video(path, levels):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, options={"g": "2"})
        stream.height, stream.width = 16, 32
        for level in levels:
            frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), level, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_lerobot(root, version):
    """Two episodes. Frame n of the data set has the state [n, -n] and the grey level 30 n."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def table(name, rows):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(arrow.Table.from_pylist(rows), root / name)

    def text(name, *objects):
        lines = "".join(json.dumps(item, ensure_ascii=False) + "\r\n" for item in objects)
        (root / name).write_bytes(codecs.BOM_UTF8 + lines.encode())

    places = [(e, frame) for e, length in enumerate(LENGTHS) for frame in range(length)]
    rows = [
        {"state": [n, -1.0 * n], "timestamp": f / 10, "episode_index": e, "task_index": e}
        | {"wrist": {"bytes": encoded(pixels(seed=n))}}
        for n, (e, f) in enumerate(places)
    ]
    tasks = [{"task_index": 0, "task": "öffnen"}, {"task_index": 1, "task": "close"}]
    episodes = [{"episode_index": e, "length": length} for e, length in enumerate(LENGTHS)]
    (root / "meta").mkdir(parents=True)
    if version == "v2.1":
        name = "{episode_index}"
        text("meta/tasks.jsonl", *tasks)
        text("meta/episodes.jsonl", *episodes)
        for e, frames in enumerate((range(3), range(3, 8))):
            table(f"data/{e}.parquet", [rows[n] for n in frames])
            write_video(root / f"videos/top/{e}.mp4", [30 * n for n in frames])
    else:
        name = "{chunk_index}{file_index}"
        files = {f"{k}/{i}_index": 0 for k in ("data", "videos/top") for i in ("chunk", "file")}
        starts = [{"videos/top/from_timestamp": start} for start in (0.0, 0.3)]
        table("meta/tasks.parquet", tasks)
        table("meta/episodes/0/0.parquet", [episodes[e] | files | starts[e] for e in range(2)])
        table("data/00.parquet", rows)
        write_video(root / "videos/top/00.mp4", range(0, 240, 30))
    features = {
        "state": {"dtype": "float32", "shape": [2]},
        "top": {"dtype": "video", "shape": [3, 16, 32]},
        "wrist": {"dtype": "image", "shape": [12, 16, 3]},
    }
    paths = {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    info = {"codebase_version": version, "fps": 10, "total_episodes": 2, "features": features}
    text("meta/info.json", info | paths)
    return root


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_frames_line_up_with_their_rows(tmp_path, version, caplog):
    source, out = write_lerobot(tmp_path / "my robot", version), tmp_path / "out"
    assert data.import_lerobot(source, out) == 2
    assert "partial" not in caplog.text
    first, second = data.read_episodes(out, decode_images=False).as_numpy_iterator()
    assert (first["task"].decode(), second["task"], len(first["top"])) == ("öffnen", b"close", 3)
    assert second["state"].tolist() == [[n, -n] for n in range(3, 8)]
    assert second["wrist"][0] == encoded(pixels(seed=3))
    levels = [np.mean(Image.open(io.BytesIO(frame))) for frame in second["top"]]
    np.testing.assert_allclose(levels, range(90, 240, 30), atol=5)
    assert data.infer_specs(out)["top"].shape == (16, 32, 3)


def test_a_short_video_is_reported_and_not_padded(tmp_path, capsys):
    source, out = write_lerobot(tmp_path / "source", "v2.1"), tmp_path / "out"
    write_video(source / "videos/top/1.mp4", [0, 0])
    assert t2r.run(["import", "lerobot", str(source), "--out", str(out), "--size", "8x10"]) == 0
    assert "expected a frame at 0.200 s, found none): episode 1" in capsys.readouterr().err
    assert ["top" in m.feature_lists.feature_list for m in messages(out)] == [True, False]
    spec = data.infer_specs(out)["top"]
    assert spec.is_optional and spec.shape == (8, 10, 3)


def test_a_wrong_shape_in_the_metadata_does_not_recut_the_rows(tmp_path):
    info = write_lerobot(tmp_path / "source", "v2.1") / "meta" / "info.json"
    info.write_bytes(info.read_bytes().replace(b'"shape": [2]', b'"shape": [1.0]'))
    data.import_lerobot(tmp_path / "source", tmp_path / "out")
    assert data.infer_specs(tmp_path / "out")["state"].shape == [2]


def test_what_is_no_lerobot_data_set_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"no meta/info\.json"):
        data.import_lerobot(tmp_path, tmp_path / "out")
    (tmp_path / "meta").mkdir()
    for version, words in {"v4.0": "expected version v2 or v3", "v2.1": "found no 'fps'"}.items():
        (tmp_path / "meta" / "info.json").write_text(json.dumps({"codebase_version": version}))
        with pytest.raises(DataError, match=words):
            data.import_lerobot(tmp_path, tmp_path / "out")
