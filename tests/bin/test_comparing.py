import json
import math

import numpy as np
import pytest
from PIL import Image

from tensor2robot._internal import fs, run_folder
from tensor2robot.bin.t2r import run

T_2 = 4.3027  # Student's 97.5th percentile with two degrees of freedom.


def trained(folder, seed, loss, step=10, **settings):
    """A folder as `t2r train` left it in the first release."""
    lines = ["train_eval_model.t2r_model = @Model()", "Model.depth = 2"]
    lines += [f"train_eval_model.seed = {seed}", f"train_eval_model.model_dir = {str(folder)!r}"]
    lines += [f"Hook.export_dir = {f'{folder}/now'!r}"]
    lines += [f"Model.{name} = {value!r}" for name, value in settings.items()]
    fs.write_text(folder / "operative_config-0.gin", "\n".join(lines) + "\n")
    run_folder.write_metrics(str(folder), "eval", 2, {"loss": 99.0})
    run_folder.write_metrics(str(folder), "eval", step, {"loss": loss})


def experiment(folder, seed, *bindings, **means):
    settings = ["experiment reach", f"seed {seed}", "import os", "Env.size = 1", *bindings]
    fs.write_json(folder / "settings.json", {"settings": settings}, 1)
    metrics = {name: {"mean": mean, "ci95": 0.5, "n": 9} for name, mean in means.items()}
    if metrics:
        fs.write_json(folder / "report.json", {"seed": seed, "metrics": metrics}, 1)


@pytest.fixture
def compare(tmp_path):
    def rows(*arguments):
        assert run(["compare", *map(str, arguments), "--out", str(tmp_path / "out")]) == 0
        return json.loads((tmp_path / "out/comparison.json").read_text())["rows"]

    return rows


def test_seeds_give_intervals_and_pairing_removes_what_they_share(tmp_path, compare, capsys):
    for seed, (slow, fast) in enumerate([(1.0, 0.9), (2.0, 1.8), (3.0, 2.7)]):
        trained(tmp_path / f"a/{seed}", seed, slow, rate=0.1)
        trained(tmp_path / f"b/{2 - seed}", seed, fast, rate=0.2)
    first, second = compare(tmp_path / "a", tmp_path / "b", tmp_path / "a/0")

    assert [first["settings"], second["settings"]] == [{"rate": "0.1"}, {"rate": "0.2"}]
    assert first["summary"] == pytest.approx({"mean": 2, "ci95": T_2 / 3**0.5, "n": 3}, rel=1e-3)
    paired = {"mean": -0.2, "ci95": 0.1 * T_2 / 3**0.5, "n": 3}
    assert first["difference"] is None and second["difference"] == pytest.approx(paired, rel=1e-3)
    printed = capsys.readouterr().out
    assert "-0.2 ± 0.25" in printed and "depth" not in printed
    assert np.asarray(Image.open(tmp_path / "out/comparison.png")).std() > 0


def test_runs_that_are_not_alike_are_never_pooled(tmp_path, compare):
    trained(tmp_path / "a/0", 0, 1.0)
    trained(tmp_path / "a/1", 1, 2.0)
    trained(tmp_path / "a/half way", 2, 3.0, step=5)
    trained(tmp_path / "b/same seed", 0, 4.0)
    rows = compare(tmp_path / "a", tmp_path / "b")
    assert [row["values"] for row in rows] == [[1.0, 2.0], [4.0], [3.0]]
    assert [row["settings"]["steps"] for row in rows] == ["10", "10", "5"]
    assert [row["difference"]["n"] for row in rows[1:]] == [1, 0]


def test_a_diverged_seed_is_not_dropped_and_text_stays_text(tmp_path, compare, capsys):
    trained(tmp_path / "runs [1]/a", 0, 1.0, note=r"$\nosuch$ | 日本")
    trained(tmp_path / "runs [1]/b", 1, math.nan, note=r"$\nosuch$ | 日本")
    trained(tmp_path / "runs [1]/c", 0, 1.0, note="plain")
    assert compare((tmp_path / "runs [1]").as_uri())[0]["summary"]["mean"] is None
    assert "not finite" in capsys.readouterr().out


def test_an_experiments_metrics_are_set_against_a_control(tmp_path, compare, capsys):
    for seed, (ours, control) in enumerate([(0.8, 0.6), (0.7, 0.6), (0.9, 0.6)]):
        experiment(tmp_path / f"runs/{seed}", seed, success=ours, control=control)
        trained(tmp_path / f"runs/{seed}/model", seed, 1.0)
    experiment(tmp_path / "runs/unfinished", 3)
    ours, control = compare(tmp_path / "runs", "--against", "control")
    assert ours["difference"]["mean"] == pytest.approx(0.2) and control["difference"] is None
    assert "Left out, with no metrics" in capsys.readouterr().err


def test_a_control_is_subtracted_only_from_its_family_or_from_what_is_chosen(tmp_path, compare):
    experiment(tmp_path / "a", 0, success=0.8, success_tuned=0.5, success_far=0.6, seconds=9.0)

    def gaps(*arguments):
        rows = compare(tmp_path / "a", "--against", "success_tuned", *arguments)
        return {r["metric"]: r["difference"] and round(r["difference"]["mean"], 6) for r in rows}

    assert gaps() == {"success": 0.3, "success_tuned": None, "success_far": 0.1, "seconds": None}
    assert gaps("--metrics", "*_far,seconds") == {"success_far": 0.1, "seconds": 8.5}


def test_a_setting_that_changes_no_result_does_not_part_seeds(tmp_path, compare):
    experiment(tmp_path / "a", 0, "train_eval_model.progress_bar = False", success=0.5)
    experiment(tmp_path / "b", 1, "x/train_eval_model.save_checkpoints_secs = 1", success=0.7)
    [row] = compare(tmp_path / "a", tmp_path / "b")
    assert row["values"] == [0.5, 0.7]


def test_reports_that_were_copied_alone_are_grouped_by_their_place(tmp_path, compare):
    for place, seed, mean in [("a", 0, 0.5), ("a", 1, 0.7), ("b", 2, 0.1)]:
        report = {"experiment": "reach", "seed": seed, "metrics": {"success": {"mean": mean}}}
        fs.write_json(tmp_path / f"runs/{place}/{seed}/report.json", report, 1)
    assert [row["values"] for row in compare(tmp_path / "runs")] == [[0.5, 0.7], [0.1]]


def test_a_binding_that_one_experiment_lacks_is_shown(tmp_path, compare):
    experiment(tmp_path / "a", 0, "Env.noise = 1", success=0.5)
    experiment(tmp_path / "b", 0, "Env.noise = 2", "Env.dark = True", success=0.5)
    settings = [row["settings"] for row in compare(tmp_path / "a", tmp_path / "b")]
    assert settings == [{"noise": "1", "dark": "default"}, {"noise": "2", "dark": "True"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["Runs"], "Did you mean 'runs'"), (["runs", "--metrics", "los"], "Did you mean 'loss'")],
)
def test_a_mistake_names_the_fix(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    trained(tmp_path / "runs", 0, 1.0)
    assert run(["compare", *arguments]) == 1
    assert message in capsys.readouterr().err
