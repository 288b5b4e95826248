import json

import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tests.support.docs import code_blocks
from tests.support.worlds import exported, offset_learner

ENV = "tests.support.worlds:Offset"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_collect_records_demonstrations_of_several_tasks(tmp_path, capsys):
    flags = f"--env {ENV} --policy demo --num_tasks 3 --num_episodes 2 --out demos"
    assert run(["collect", *flags.split()]) == 0
    out = capsys.readouterr().out
    assert "demo_success: 100% (44% to 100%)" in out and "Recorded 6 episodes in demos" in out
    assert len({e["task"].numpy() for e in t2r.read_episodes("demos")}) == 3
    assert (tmp_path / "demos/reports/collect_gs0_t0.gif").exists()


def test_eval_adapts_an_export_on_each_number_of_demonstrations(tmp_path_factory, tmp_path):
    flags = f"--env {ENV} --num_tasks 4 --num_demos 0 1 --seed 0 --out scores"
    assert run(["eval", exported(tmp_path_factory, offset_learner), *flags.split()]) == 0
    reports = [
        json.loads((tmp_path / f"scores/demos_{n}/reports/eval_gs0_t0.json").read_text())
        for n in (0, 1)
    ]
    assert [report["metrics"]["step_0_success"]["mean"] for report in reports] == [0, 1]
    first, second = ({episode["task"] for episode in report["episodes"]} for report in reports)
    assert first == second


def test_eval_scores_a_task_that_kept_its_demonstrations_as_it_is(tmp_path_factory, tmp_path):
    export = t2r.load_predictor(exported(tmp_path_factory, offset_learner))
    task = export.adapt({"state": [[0, 0]]}, {"action": [[0.3, 0.4]]})
    task.save("task", keep_demonstrations=True)
    assert run(["eval", "task", *f"--env {ENV} --num_episodes 2 --out .".split()]) == 0
    report = json.loads((tmp_path / "reports/eval_gs0_t0.json").read_text())
    assert report["metrics"]["reward"]["mean"] == pytest.approx(3 * -0.5)


def test_the_pages_config_serves_all_three_commands(tmp_path, capsys):
    (tmp_path / "pendulum.gin").write_text(code_blocks("rollouts.md", "gin")[0])
    small = ["collect_eval_loop.num_collect = 2", "collect_eval_loop.num_eval = 1"]
    flags = ["--gin_configs", "pendulum.gin", "--gin_bindings", *small]
    for command in (["collect"], ["eval"], ["collect", "--loop"]):
        assert run([*command, *flags]) == 0
    assert "length: 50" in capsys.readouterr().out
    assert len(list(tmp_path.glob("rollouts/policy_collect/*.tfrecord"))) == 4
    assert (tmp_path / "rollouts/eval/reports/eval_gs0_t0.json").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("collect --env CartPole-v1 --policy random", "Expected --out"),
        ("collect --out x --policy random", "Expected --env"),
        ("collect --out x --env CartPole-v1", "Expected a policy"),
        ("collect --out x --env CartPole-v1 --policy demo", "get_demonstration"),
        ("collect --out x --env nowhere:Env --policy random", "No module named 'nowhere'"),
        ("collect --loop --env CartPole-v1", "set the env there"),
        ("eval nothing --env CartPole-v1", "no such path"),
        ("eval --env CartPole-v1 --policy random --num_episodes 0", "1 or more"),
        ("eval --env CartPole-v1 --policy random --num_tasks 2", "reset_task"),
        ("eval x --data y --env CartPole-v1", "--env cannot go with --data"),
        ("eval x --tasks a", "--tasks needs --data"),
        ("eval --data y", "needs EXPORT"),
    ],
)
def test_mistakes_are_told_and_write_nothing(command, message, capsys, tmp_path):
    assert run(command.split()) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
