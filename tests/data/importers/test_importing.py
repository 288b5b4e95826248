import importlib.metadata
import itertools
import json
import re
import shutil
import signal
import subprocess
import sys

import gin
import numpy as np
import pytest

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.data.importers import Episode, import_episodes, read_video, writer
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.description import Camera, Part
from tests.data.importers.sources import RED, imported, messages, pixels, write_video

PLUGIN = '''
import os, signal
from typing import Literal
import numpy as np
from tensor2robot.data.importers import Episode
from tensor2robot.data.importers import writer

def recognizes(path):
    return path.name == "lab"

def read(path, count: int = 2, arm: Literal["left", "right"] = "left", scale=(1,), mirror=False):
    """Our lab's logs.

    Args:
      count: How many episodes,
        at most 100%.
    """
    writer._SHARD_BYTES = 1 if "DIE_AT" in os.environ else writer._SHARD_BYTES
    for n in range(count):
        if str(n) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        yield Episode({"x": np.full(2, -n if mirror else n)}, task=arm)
'''


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "lab_logs.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab").mkdir()
    yield "lab"
    sys.modules.pop("lab_logs", None)


@pytest.fixture
def store(tmp_path):
    """Imports some episodes, and reads them back."""

    def run(*episodes, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        import_episodes(lambda _: episodes, tmp_path / "none", tmp_path / "out", **options)
        return list(data.load_episodes(tmp_path / "out"))

    return run


def test_a_functions_arguments_are_its_flags(lab, capsys):
    episodes = imported("lab_logs:read", lab, "out", "--count", 3, "--arm", "right", "--mirror")
    assert [(e.task, e.steps["x"][0]) for e in episodes] == [("right", -n) for n in range(3)]
    with pytest.raises(SystemExit):
        t2r.run(["import", "lab_logs:read", "--help"])
    words = " ".join(capsys.readouterr().out.split())
    assert "Our lab's logs." in words and "How many episodes, at most 100%. (default: 2)" in words


def test_the_commands_find_an_installed_importer(lab, monkeypatch, capsys):
    point = importlib.metadata.EntryPoint("ours", "lab_logs:read", "tensor2robot.importers")
    monkeypatch.setattr(
        importlib.metadata, "entry_points", lambda group: [point] * (group == point.group)
    )
    assert len(imported("ours", lab, "out")) == 2
    assert t2r.run(["inspect", lab]) == 0
    assert "t2r import ours lab --out records/lab" in capsys.readouterr().out


def test_streams_are_chosen_and_renamed(store):
    steps = {"obs": {"a": [1], "b": [2]}, "next_obs": {"a": [3]}, "actions": [4], "lang": ["go"]}
    options = {
        "rename": {"obs": "seen", "actions": "action"},
        "exclude": ["*/b"],
        "task_key": "lang",
    }
    (episode,) = store(Episode(steps), keys=["obs"], **options)
    assert episode.task == "go" and episode.steps == {"action": [4], "seen/a": [1]}
    assert store(Episode(steps, "old"), task="new")[0].task == "new"
    with pytest.raises(ConfigError, match="Did you mean 'actions'"):
        store(Episode(steps), keys=["obs", "actoins"])
    with pytest.raises(ConfigError, match="not taken, found 'lang'"):
        store(Episode(steps), rename={"actions": "lang"})
    with pytest.raises(ConfigError, match=r"expected one of \['train'\], found 'valid'"):
        store(Episode(steps, splits=["train"]), split="valid")


def test_each_loss_is_stated_and_can_be_turned_off(store, caplog):
    caplog.set_level("INFO", "tensor2robot")
    steps = {"x": np.array([1 / 3]), "time": np.array([1.7e9 + 0.01]), "camera": pixels()[None]}
    steps |= {"segmentation": pixels()[None], "grey": pixels()[None, ..., :1]}
    (lossy,) = store(Episode(steps))
    assert [key for key in steps if not np.array_equal(lossy.steps[key], steps[key])] == [
        "x",
        "camera",
    ]
    assert "camera: JPEG of quality 95" in caplog.text
    assert re.search(r"x: narrowed to float32 .* by up to 9.9e-09", caplog.text)
    caplog.clear()
    (exact,) = store(Episode(steps), image_format="png", exact_floats=True)
    np.testing.assert_equal(exact.steps, steps)
    assert "Changed" not in caplog.text


def test_a_generator_that_reuses_its_buffer_keeps_its_order_across_threads(store):
    def frames(buffer=np.zeros((300, 400, 3), np.uint8)):  # noqa: B008
        for level in range(40):
            buffer[:] = level
            yield buffer

    (episode,) = store(Episode({"camera": frames()}), image_format="png")
    assert episode.steps["camera"][:, 0, 0, 0].tolist() == list(range(40))


def test_an_episode_whose_actions_cannot_be_stored_is_left_out_whole(store, caplog):
    episodes = [Episode({"action": np.ones((2, width)), "x": [1, 2]}) for width in (3, 4)]
    assert len(store(*episodes)) == 1
    assert "left out whole, for its action" in caplog.text


@pytest.mark.parametrize(
    ("episodes", "words"),
    [
        ([{"x": [1]}], "found dict"),
        ([Episode({"x": [1, 2], "y": [1]})], "as many steps in every stream"),
        ([Episode({"x": "text"})], "a value for each step"),
        ([Episode({"camera": [RED]}), Episode({"camera": [RED[:9]]})], "give --size"),
        ([Episode({"t": [0.0]}), Episode({"t": [1.7e9 + 0.25]})], "--exact_floats"),
        ([Episode({"x": [1]}, fps=30), Episode({"x": [2]}, fps=10)], "30 steps a second"),
        ([], "found none"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(store, tmp_path, episodes, words):
    with pytest.raises(DataError, match=words):
        store(*episodes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("whites", [(1, 255), (255, 1)])
def test_pictures_of_another_range_are_left_out(store, tmp_path, caplog, whites):
    store(*(Episode({"image": [RED / 255 * white], "x": [0]}) for white in whites))
    assert ["image" in m.feature_lists.feature_list for m in messages(tmp_path / "out")] == [1, 0]
    assert "--exact_floats keeps such values): episode 1" in caplog.text


def test_no_episode_is_stored_with_an_action_that_nobody_gave(store, caplog):
    actions = [{}, {"action": [1.0]}, {"action": [np.nan]}, {}, {"action": [2.0]}]
    episodes = store(*(Episode({"x": [0], **action}) for action in actions))
    assert [episode.steps["action"].item() for episode in episodes] == [1, 2]
    assert "NaN or infinite values): episode 2" in caplog.text
    assert "it has no action, as the others do): episodes 0, 3" in caplog.text


def test_depth_keeps_its_holes_and_turns_with_its_camera(store, tmp_path, caplog):
    depth = np.linspace(0, 1, 12 * 16, dtype=np.float32).reshape(1, 12, 16, 1)
    depth[0, 0, 0] = np.nan
    steps = {"wrist_image": depth, "depth_camera/color": pixels()[None]}
    (episode,) = store(Episode(steps), turn=90, image_format="png")
    for key, frames in steps.items():
        np.testing.assert_array_equal(episode.steps[key], np.rot90(frames, 1, (1, 2)), strict=True)
    assert "wrist_image has NaN" in caplog.text
    assert data.read_description(tmp_path / "out").cameras == {
        "wrist_image": Camera((12, 16), 90, "nearest"),
        "depth_camera/color": Camera((12, 16), 90, "stretch"),
    }


def test_pictures_can_be_what_openpis_clients_send(store):
    tools, frame = pytest.importorskip("openpi_client.image_tools"), pixels(48, 64)
    options = {"size": 20, "pad": True, "turn": 180, "image_format": "png"}
    (episode,) = store(Episode({"camera": [frame]}), **options)
    sent = tools.resize_with_pad(frame[::-1, ::-1], 20, 20)
    np.testing.assert_array_equal(episode.steps["camera"][0], sent)


def test_episodes_are_stored_in_one_order_with_what_they_mean(store, tmp_path, caplog):
    def episode(names):
        state = np.linspace(0, 1, 20)[:, None] + [{"pan": 1, "elbow": 2}[name] for name in names]
        steps = {"q": state, "actions": state + 0.05}
        return Episode(steps, fps=30, columns=dict.fromkeys(steps, names))

    caplog.set_level("INFO", "tensor2robot")
    given = {"parts": {"joints": [{"size": 2, "kind": "angle"}]}}
    episodes = episode(["pan", "elbow"]), episode(["elbow", "pan"])
    stored = store(*episodes, rename={"q": "joints"}, description=given)
    assert [e.steps["joints"][0].tolist() for e in stored] == [[1, 2]] * 2
    assert data.read_description(tmp_path / "out").parts == {
        "joints": (Part(2, "angle"),),
        "actions": (Part(2, control="target", observation="joints"),),
    }
    assert "actions[0:2]: vector as a target of joints[0:2]" in caplog.text


def test_a_description_can_come_from_a_file(lab, tmp_path, capsys):
    (tmp_path / "robot.json").write_text(json.dumps({"fps": 50}))
    imported("lab_logs:read", lab, "fast", "--description", "robot.json")
    assert t2r.run(["inspect", "fast"]) == 0 and "50 steps a second" in capsys.readouterr().out
    (tmp_path / "robot.json").write_text(json.dumps({"fps": 5}))
    imported("lab_logs:read", lab, "slow", "--description", "robot.json")
    assert t2r.run(["inspect", "fast", "slow"]) == 1


def test_an_endless_episode_is_refused_at_the_limit(store):
    gin.bind_parameter(f"{data.DataLimits.__name__}.max_record_bytes", 10_000)
    with pytest.raises(DataError, match="max_record_bytes"):
        store(Episode({"camera": itertools.repeat(RED)}))


@pytest.mark.parametrize("source_changes", [False, True])
def test_an_interrupted_import_goes_on_unless_its_source_changed(tmp_path, source_changes):
    source, out, read, stops = tmp_path / "source", tmp_path / "out", [], [KeyboardInterrupt]
    source.write_text("old")

    def stream(n):
        read.append(n)
        if n == 2 and stops:
            raise stops.pop()
        yield n / 3

    def importer(_):
        return (Episode({"x": stream(n)}, splits=[f"fold {n % 2}"]) for n in range(4))

    with pytest.raises(KeyboardInterrupt):
        import_episodes(importer, source, out)
    with pytest.raises(DataError):
        list(data.load_episodes(out))
    if source_changes:
        source.write_text("newer")
    assert import_episodes(importer, source, out) == 4
    assert read[3:] == ([0, 1, 2, 3] if source_changes else [2, 3])
    import_episodes(importer, source, tmp_path / "whole")
    files = [{p.name: p.read_bytes() for p in path.iterdir()} for path in (out, tmp_path / "whole")]
    assert files[0] == files[1]


def test_an_import_that_was_stopped_as_it_moved_its_files_finishes(lab, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_sidecar", interrupt)
        assert t2r.run(["import", "lab_logs:read", lab, "--out", "out"]) == 130
    assert len(imported("lab_logs:read", lab, "out")) == 2


@pytest.mark.slow
def test_a_killed_import_goes_on_and_needs_no_tensorflow(lab, monkeypatch):
    code = (
        "import sys; sys.modules['tensorflow'] = None; from tensor2robot.bin import t2r; t2r.main()"
    )
    command = [
        sys.executable,
        "-c",
        code,
        "import",
        "lab_logs:read",
        lab,
        "--out",
        "out",
        "--count",
        "5",
    ]
    monkeypatch.setenv("DIE_AT", "3")
    assert subprocess.run(command).returncode == -signal.SIGKILL
    monkeypatch.delenv("DIE_AT")
    assert (
        "after the 3 episodes"
        in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )
    firsts = [
        m.feature_lists.feature_list["x"].feature[0].int64_list.value[0] for m in messages("out")
    ]
    assert firsts == [0, 1, 2, 3, 4]


def test_a_video_gives_the_frames_that_were_asked_for_and_no_others(tmp_path, caplog):
    write_video(path := tmp_path / "a.mp4", range(0, 180, 30))

    def levels(*arguments, **options):
        return [round(frame.mean() / 30) for frame in read_video(path, *arguments, **options)]

    assert levels() == [0, 1, 2, 3, 4, 5] and levels(times=[0.29, 0.31, 0.5]) == [3, 3, 5]
    assert levels(4) == [0, 1, 2, 3] and "the last 2 of a video's frames" in caplog.text
    with pytest.raises(DataError, match="expected 7 frames, found 6"):
        levels(7)
    path.write_bytes(b"")
    with pytest.raises(DataError, match="expected a whole video"):
        levels()
