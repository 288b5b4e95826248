import ast
import json
import textwrap

import numpy as np
import pytest
from PIL import Image

import tensor2robot
from tensor2robot.bin import t2r
from tensor2robot.specs import convert_to_tensorspecstruct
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
