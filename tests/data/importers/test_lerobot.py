import hashlib
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.errors import DataError
from tensor2robot.specs.description import Part
from tests.data.importers.sources import (
    encoded,
    imported,
    messages,
    pixels,
    write_lerobot,
    write_video,
)

EPISODES = "meta/episodes/0/0.parquet"


def change_rows(path, change, target=None):
    """Rewrites a table with what `change` makes of its rows."""
    import pyarrow.parquet

    rows = change(pyarrow.parquet.read_table(path).to_pylist())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), target or path)


def change_feature(root, key, **fields):
    info = json.loads((root / "meta/info.json").read_bytes())
    info["features"][key] = info["features"].get(key, {}) | fields
    (root / "meta/info.json").write_text(json.dumps(info))


def levels(episode):
    return np.rint(episode.steps["top"].mean((1, 2, 3)) / 30).tolist()


@pytest.fixture
def v3(tmp_path):
    return write_lerobot(tmp_path / "source", "v3.0")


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


@pytest.mark.parametrize("change", [{"videos/top/to_timestamp": 0.2}, {}])
def test_a_short_clip_never_takes_the_next_episodes_frames(v3, tmp_path, change, capsys):
    write_video(v3 / "videos/top/00.mp4", [0, 30, *range(90, 240, 30)])
    later = {"videos/top/from_timestamp": 0.2, "videos/top/to_timestamp": 0.7}
    change_rows(v3 / EPISODES, lambda rows: [rows[0] | change, rows[1] | later])
    _, second = imported("lerobot", v3, tmp_path / "out")
    assert "has no frame at 0.200 s): episode 0" in capsys.readouterr().err
    assert "top" not in messages(tmp_path / "out")[0].feature_lists.feature_list
    assert levels(second) == [3, 4, 5, 6, 7]


def test_rows_and_frames_are_found_behind_a_stale_file_index(v3, tmp_path):
    change_rows(v3 / "data/00.parquet", lambda rows: rows[3:], v3 / "data/01.parquet")
    change_rows(v3 / "data/00.parquet", lambda rows: rows[:3])
    write_video(v3 / "videos/top/00.mp4", [0, 30, 60, 60, 60])
    write_video(v3 / "videos/top/01.mp4", range(90, 240, 30))
    change_rows(
        v3 / EPISODES, lambda rows: [row | {"videos/top/from_timestamp": 0.0} for row in rows]
    )
    first, second = imported("lerobot", v3, tmp_path / "out")
    assert second.steps["state"][:, 0].tolist() == levels(second) == [3, 4, 5, 6, 7]
    assert levels(first) == [0, 1, 2]


def test_a_clip_that_two_episodes_claim_goes_to_neither(v3, tmp_path):
    change_rows(
        v3 / EPISODES, lambda rows: [row | {"videos/top/from_timestamp": 0.0} for row in rows]
    )
    assert ["top" in e.steps for e in imported("lerobot", v3, tmp_path / "out")] == [False, False]


def test_an_instruction_that_changes_is_kept_for_each_step(v3, tmp_path):
    change_rows(
        v3 / "data/00.parquet", lambda rows: [*rows[:2], rows[2] | {"task_index": 1}, *rows[3:]]
    )
    first, second = imported("lerobot", v3, tmp_path / "out")
    assert [text.decode() for text in first.steps["task_text"]] == ["öffnen", "öffnen", "close"]
    assert first.task == "öffnen" and set(second.steps["task_text"]) == {b"close"}


@pytest.mark.parametrize(
    ("mark", "layout"),
    [
        ({"info": {"is_depth_map": True}}, "yuv420p12le"),
        ({"info": {"video.is_depth_map": True}}, "gray16le"),
        ({"video_info": {"video.is_depth_map": True}}, "yuv420p10le"),
        ({}, "gray12le"),
    ],
)
def test_depth_video_keeps_its_codes_however_it_is_marked(v3, tmp_path, mark, layout):
    write_video(v3 / "videos/top/00.mp4", range(1000, 1008), layout)
    change_feature(v3, "top", **mark)
    depth = imported("lerobot", v3, tmp_path / "out", "--size", 8)[1].steps["top"]
    assert depth.shape == (5, 16, 32, 1) and depth[:, 3, 3, 0].tolist() == [*range(1003, 1008)]


@pytest.mark.parametrize(("use_log", "middle"), [(True, 3.0), (False, 4.0)])
def test_quantised_depth_comes_back_in_metres(v3, tmp_path, use_log, middle):
    write_video(v3 / "videos/top/00.mp4", [0, 2048, 4095] * 3, "gray12le")
    scale = {"video.depth_min": 1, "video.depth_max": 7, "video.shift": 1, "video.use_log": use_log}
    change_feature(v3, "top", info={"is_depth_map": True, **scale})
    depth = imported("lerobot", v3, tmp_path / "out")[0].steps["top"]
    np.testing.assert_allclose(depth[:, 0, 0, 0], [1, middle, 7], atol=1e-3)


@pytest.mark.parametrize(
    ("value", "kind"),
    [(np.uint16(1234), "TIFF"), (np.float32(1.234), "TIFF"), (np.uint16(7), "PNG")],
)
def test_depth_images_keep_their_values(v3, tmp_path, value, kind):
    cell = {"wrist": {"bytes": encoded(np.full((12, 16), value), kind)}}
    change_rows(v3 / "data/00.parquet", lambda rows: [row | cell for row in rows])
    depth = imported("lerobot", v3, tmp_path / "out", "--size", 8)[0].steps["wrist"]
    assert depth.shape == (3, 12, 16, 1) and depth.dtype == value.dtype and np.all(depth == value)


def test_copies_and_hidden_files_change_nothing(v3, tmp_path):
    data.import_lerobot(v3, tmp_path / "clean")
    for path in (v3 / EPISODES, v3 / "data/00.parquet", v3 / "videos/top/00.mp4"):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    data.import_lerobot(v3, tmp_path / "out")
    assert messages(tmp_path / "out") == messages(tmp_path / "clean")


def test_empty_and_stray_files_are_named(tmp_path, capsys):
    source = write_lerobot(tmp_path / "source", "v2.1")
    shutil.copy(source / "data/1.parquet", source / "data/7.parquet")
    (source / "data/0.parquet").write_bytes(b"")
    assert [episode.task for episode in imported("lerobot", source, tmp_path / "out")] == ["close"]
    said = capsys.readouterr().err
    assert "expected a whole Parquet file" in said and "does not name: 7.parquet" in said


def test_marked_depth_that_looks_like_a_picture_is_not_made_one(v3, tmp_path):
    metres = (pixels()[..., 0] / 255).astype(np.float32)
    cell = {"camera": {"bytes": encoded(metres, "TIFF")}}
    change_rows(v3 / "data/00.parquet", lambda rows: [row | cell for row in rows])
    change_feature(v3, "camera", dtype="image", shape=[12, 16, 1], info={"is_depth_map": True})
    depth = imported("lerobot", v3, tmp_path / "out")[0].steps["camera"]
    np.testing.assert_array_equal(depth[0, ..., 0], metres, strict=True)


def test_splits_keep_their_episodes(v3, tmp_path):
    info = json.loads((v3 / "meta/info.json").read_bytes())
    (v3 / "meta/info.json").write_text(
        json.dumps(info | {"splits": {"train": "0:1", "val": "1:2"}})
    )
    data.import_lerobot(v3, out := tmp_path / "out")
    assert [episode.task for episode in data.load_episodes(f"{out}:val")] == ["close"]


def test_a_clip_may_end_at_the_time_of_its_last_frame(v3, tmp_path):
    ends = [{"videos/top/to_timestamp": end} for end in (0.2, 0.7)]
    change_rows(v3 / EPISODES, lambda rows: [rows[n] | ends[n] for n in range(2)])
    first, second = imported("lerobot", v3, tmp_path / "out")
    assert levels(first) + levels(second) == list(range(8))


@pytest.mark.parametrize("names", [{"motors": ["b.pos", "a.pos"]}, [["b.pos", "a.pos"]]])
def test_names_targets_and_language_are_kept(v3, tmp_path, names):
    said = [{"role": "assistant", "content": "grasp the cup"}]
    cells = {"observation.state": [0.0, 1.0], "action": [1.0, 0.0], "language_persistent": said}
    change_rows(v3 / "data/00.parquet", lambda rows: [row | cells for row in rows])
    change_feature(v3, "observation.state", dtype="float32", shape=[2], names=["a.pos", "b.pos"])
    change_feature(v3, "action", dtype="float32", shape=[2], names=names)
    change_feature(v3, "language_persistent", dtype="language", shape=[1])
    episode = imported("lerobot", v3, tmp_path / "out", "--rename", "observation.state=q")[0]
    assert json.loads(episode.steps["language_persistent"][0]) == said
    description = data.read_description(tmp_path / "out")
    assert description.columns["action"] == ("b.pos", "a.pos")
    targets = tuple(Part(1, control="target", observation="q", start=n) for n in (1, 0))
    assert description.parts["action"] == targets


def test_only_the_frames_that_a_person_drove_are_demonstrations(v3, tmp_path, monkeypatch):
    def mark(rows):
        driven = (3, 5, 6)  # The first episode has rows 0 to 2.
        return [row | {"intervention": [row["state"][0] in driven]} for row in rows]

    for path in v3.glob("data/*.parquet"):
        change_rows(path, mark)
    change_feature(v3, "intervention", dtype="bool", shape=[1])
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path.parent))
    assert t2r.run(["import", "lerobot", f"{tmp_path.name}/source", "--out", f"{tmp_path}/a"]) == 0
    assert [levels(episode) for episode in data.load_episodes(tmp_path / "a")] == [[3], [5, 6]]
    change_feature(v3, "state", names=["x", "y"])  # The cached files count as the source.
    assert t2r.run(["import", "lerobot", f"{tmp_path.name}/source", "--out", f"{tmp_path}/a"]) == 1
    flags = ["--out", f"{tmp_path}/b", "--keep_policy_frames"]
    assert t2r.run(["import", "lerobot", str(v3), *flags]) == 0
    assert [len(levels(episode)) for episode in data.load_episodes(tmp_path / "b")] == [3, 5]


def test_a_hub_id_is_downloaded_once_and_a_slip_in_a_local_path_is_not_sent(v3, tmp_path):
    names = [path.relative_to(v3).as_posix() for path in v3.rglob("*") if path.is_file()]
    fetched, asked = [], []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            if name:
                body = (v3 / name).read_bytes()
                fetched.extend([name] * (self.command == "GET"))
            elif "/tree/" in self.path:
                sizes = {name: (v3 / name).stat().st_size for name in names}
                body = [
                    {"type": "file", "path": k, "size": n, "oid": "b" * 40}
                    for k, n in sizes.items()
                ]
            else:
                body = {
                    "id": "me/cube",
                    "sha": "a" * 40,
                    "siblings": [{"rfilename": n} for n in names],
                }
            body = body if name else json.dumps(body).encode()
            self.send_response(200 if "me/cube" in self.path else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    def run(source, out):
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith(("HF_", "HTTP"))}
        env |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        command = [
            sys.executable,
            "-m",
            "tensor2robot.bin.t2r",
            "import",
            "lerobot",
            source,
            "--out",
            out,
        ]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    pytest.importorskip("huggingface_hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        results = [run("me/cube", "a"), run("me/cube", "b"), run("me/cub", "c"), run("a/typo", "d")]
        server.shutdown()
    assert [result.returncode for result in results] == [0, 0, 1, 1], results
    assert sorted(fetched) == sorted(names)
    assert [len(levels(episode)) for episode in data.load_episodes(tmp_path / "b")] == [3, 5]
    assert "or on the Hub; found none" in results[2].stderr
    assert not any("typo" in path for path in asked)
