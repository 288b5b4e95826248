import ast
import json
import shlex
import textwrap

import numpy as np
import pytest
from matplotlib.axes import Axes
from PIL import Image

import tensor2robot
from tensor2robot._internal import run_folder
from tensor2robot.bin import t2r
from tensor2robot.data.importers import Episode, import_episodes
from tensor2robot.data.inspection import inspect_dataset
from tensor2robot.specs import convert_to_tensorspecstruct
from tests.data.importers import sources
from tests.data.records import example, numbered, write

MODEL = [
    "--gin_bindings",
    "GeneralRegressionModel.feature_spec = {'joints': {'shape': [3]}}",
    "GeneralRegressionModel.label_spec = {'action': {'shape': [2]}}",
]
PLAIN = "train_eval_model.t2r_model = @GeneralRegressionModel()"


@pytest.fixture
def inspect(capsys):
    def run(*arguments, code=0):
        assert t2r.run(["inspect", *map(str, arguments)]) == code
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return run


def test_json_has_counts_keys_and_ranges(inspect, test_data, tmp_path):
    report = inspect(test_data / "episodes", "--json")
    assert (report["records"], report["steps"], report["episode_lengths"]) == (9, 54, [4, 8])
    assert report["tasks"] == {"left": 3, "right": 3, "up": 3}
    assert report["keys"]["camera"]["shape"] == [16, 16, 3] and report["problems"] == []
    path = numbered(tmp_path / "a", [4, -2, 9], "GZIP")
    key = inspect(path, "--json")["keys"]["n"]
    assert (key["dtype"], key["min"], key["max"]) == ("int64", -2, 9)
    assert inspect(path, "--max_records", 2).startswith("The first 2 records")


def test_the_printed_specs_are_ready_to_paste(inspect, test_data):
    text = inspect(test_data / "episodes").split("for Python:\n")[1]
    python, gin = map(textwrap.dedent, text.split("The same for gin:\n"))
    specs = eval(python, {"t2r": tensor2robot})
    assert repr(specs) == repr(convert_to_tensorspecstruct(ast.literal_eval(gin)))
    batch = next(iter(tensor2robot.data.read_dataset(test_data / "episodes", specs)))
    assert batch.camera.shape == (32, 16, 16, 3)


def test_the_contact_sheet_shows_the_images(inspect, test_data, tmp_path):
    for name in ("camera.tfrecord", "episodes"):
        inspect(test_data / name, "--contact_sheet", tmp_path / "sheet.png")
        sheet = np.asarray(Image.open(tmp_path / "sheet.png"), int)
        assert 0.02 < np.mean(sheet[..., 0] - sheet[..., 1] > 128) < 0.07  # The red squares.
    inspect(test_data / "reach.tfrecord", "--contact_sheet", tmp_path / "none.png", code=1)


def test_with_a_model_every_problem_is_listed(inspect, tmp_path):
    joints, action = [[0.0] * 3] * 2, [[0.0] * 2] * 2
    episodes = [
        example({"joints": joints, "action": action}, task=[b"a"]),
        example({"joints": joints, "action": [[0.0, np.nan]] * 2}, task=[b"a"]),
        example({"joints": joints, "action": action[:1]}, task=[b"a"]),
        example({"joints": [[0.0]] * 2, "actions": action}, task=[b"b"]),
    ]
    path = write(tmp_path / "a", episodes)
    report = inspect(path, "--json", "--min_episodes", 2, *MODEL, PLAIN, code=1)
    places = [(p["kind"], "".join(p["places"]).split("record ")[-1]) for p in report["problems"]]
    assert places == [
        ("non_finite", "1"),
        ("unequal_streams", "2 (1, not 2)"),
        ("mismatch", "2"),
        ("mismatch", "3"),
        ("mismatch", "3"),
        ("small_task", ""),
    ]
    assert "the record has 'actions'" in report["problems"][4]["message"]
    assert report["problems"][5]["message"] == "task 'b': expected 2 episodes, found 1"


def test_a_meta_model_is_checked_by_its_base_and_its_task_generator(inspect, test_data):
    bindings = [
        *MODEL,
        "train_eval_model.t2r_model = @MAMLModel()",
        "MAMLModel.base_model = @GeneralRegressionModel()",
        "train_eval_model.input_generator_train = @TaskInputGenerator()",
        f"TaskInputGenerator.file_patterns = {str(test_data / 'episodes')!r}",
    ]
    assert "matches MAMLModel's specs" in inspect(test_data / "episodes", *bindings)
    more = "TaskInputGenerator.num_condition_samples_per_task = 3"
    out = inspect(test_data / "episodes", *bindings, more, code=1)
    assert "task 'up': expected 4 episodes, found 3" in out


def test_damage_is_reported_with_what_could_be_read(inspect, tmp_path):
    path = numbered(tmp_path / "a", range(3))
    path.write_bytes(path.read_bytes()[:-1])
    report = inspect(path, "--json", code=1)
    assert report["records"] == 2 and "record 2: truncated" in report["problems"][0]["message"]


@pytest.mark.parametrize(
    ("importer", "write", "lengths", "rate"),
    [
        ("hdf5", lambda path: sources.write_robomimic(path.with_suffix(".h5"), 3), [2, 4], 20),
        (
            "zarr",
            lambda path: sources.write_zarr(path, img=[sources.RED] * np.ones((8, 1, 1, 1))),
            [3, 5],
            None,
        ),
        ("rosbag", sources.write_bag, [5, 5], 5),
        ("lerobot", lambda path: sources.write_lerobot(path, "v3.0"), [3, 5], 10),
    ],
)
def test_data_is_described_in_place_as_its_import_will_be(
    inspect, tmp_path, monkeypatch, importer, write, lengths, rate
):
    monkeypatch.chdir(tmp_path)
    source = write(tmp_path / "my demos")
    before = inspect(source, "--json", "--contact_sheet", "sheet.png")
    assert (before["format"], before["episode_lengths"], before["fps"]) == (importer, lengths, rate)
    assert np.ptp(np.asarray(Image.open("sheet.png"), int), axis=-1).max() > 100  # It has colour.
    assert t2r.run(shlex.split(before["next"])[1:]) == 0
    after = inspect_dataset("records/my demos")
    assert all(after[field] == before[field] for field in ("steps", "tasks", "fps"))
    for key, fields in before["keys"].items():
        assert [after["keys"][key][f] for f in ("shape", "dtype")] == [
            fields["shape"],
            fields["dtype"],
        ]


def test_constant_jumping_and_non_finite_values_are_found_before_and_after(inspect, tmp_path):
    smooth = np.linspace(0, 1, 20)
    action = np.stack([smooth, 0 * smooth, smooth + 9 * (smooth > 0.5), smooth > 0.5], 1)
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file.update(action=action, force=np.where(smooth < 1, smooth, np.nan))
    import_episodes("hdf5", tmp_path / "a.h5", tmp_path / "out")
    for name in ("a.h5", "out"):
        report = inspect(tmp_path / name, "--json")
        jump, constant = (w for w in report["warnings"] if "'action'" in w["message"])
        assert "step 10, column 2" in jump["places"][0]  # The gripper in column 3 only switches.
        assert constant["message"] == "'action' never changes in column 1"
        assert [p["message"] for p in report["problems"]] == ["'force' has NaN or infinite values"]


def test_the_plot_covers_every_action_or_every_label(inspect, tmp_path, monkeypatch):
    steps = {"joints": np.eye(3), "action": np.eye(3)[:, :2], "base_action": [1, 2, 3]}
    steps |= {"grip": np.ones((3, 1)), "fraction": [0, 0, 0]}
    import_episodes(lambda _: [Episode(steps, "$5^^ $")], tmp_path / "none", tmp_path / "out")
    titles, set_title = [], Axes.set_title

    def spy(axes, title, **options):
        titles.append(title.split(":")[0])
        return set_title(axes, title, **options)

    monkeypatch.setattr(Axes, "set_title", spy)
    inspect(tmp_path / "out", "--plot", tmp_path / "plot.png")
    assert titles == ["action", "action", "base_action"]
    labels = (
        "GeneralRegressionModel.label_spec = {'action': {'shape': [2]}, 'grip': {'shape': [1]}}"
    )
    inspect(tmp_path / "out", "--plot", tmp_path / "plot.png", *MODEL, labels, PLAIN)
    assert titles[3:] == ["action", "action", "grip"]
    inspect(tmp_path / "out", "--plot", tmp_path / "plot.png", "--plot_key", "grasp", code=1)


def test_a_runs_folder_is_described(inspect, tmp_path):
    for name in ("model.ckpt-10.index", "model.ckpt-200.index"):
        (tmp_path / name).touch()
    (tmp_path / "operative_config-0.gin").write_text(PLAIN)
    run_folder.write_metrics(str(tmp_path), "eval", 200, {"loss": 0.25})
    run_folder.write_record(str(tmp_path), {"max_train_steps": 300, "finished_at": None})
    text = inspect(tmp_path)
    for line in ("checkpoints: 10, 200", "step 200: loss 0.25", "Next:\n  t2r train"):
        assert line in text
    run_folder.write_record(str(tmp_path), {"max_train_steps": 200, "finished_at": 200})
    assert inspect(tmp_path, "--json")["next"].startswith("t2r export --model_dir")


def test_an_experiments_folder_is_described(inspect, tmp_path):
    report = {"format_version": 1, "metrics": {"success": {"mean": 0.5, "ci95": 0.1, "n": 8}}}
    (tmp_path / "report.json").write_text(json.dumps(report))
    (tmp_path / "settings.json").write_text("{}")
    assert "success  mean 0.5, ci95 0.1, n 8" in inspect(tmp_path)
