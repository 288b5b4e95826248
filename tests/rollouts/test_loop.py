import json
import os
import subprocess
import sys
import time

import pytest

from tensor2robot.errors import ConfigError, ExportError
from tensor2robot.policies import RandomPolicy
from tensor2robot.rollouts import collect_eval_loop
from tests.support.docs import ROOT
from tests.support.worlds import Offset


class Arriving(RandomPolicy):
    """Each `restore` finds the next of some steps, and then the last for ever."""

    global_step = -1

    def __init__(self, steps):
        super().__init__()
        self.steps = list(steps)

    def restore(self):
        self.global_step = max(self.global_step, self.steps.pop(0) if self.steps else -1)
        return self.global_step >= 0

    def init_randomly(self):
        self.global_step = 0


def runs(steps, **options):
    calls = []

    def run(env, policy, num_episodes, root_dir, global_step, tag):
        calls.append((env, num_episodes, root_dir, global_step, tag))

    options = {"run_agent_fn": run, "root_dir": "root", "poll_secs": 0.001, **options}
    collect_eval_loop("a", "b", lambda: Arriving(steps), 5, 2, **options)
    return calls


def test_one_round_collects_and_then_evaluates():
    assert runs([-1, 3, 4]) == [
        ("a", 5, os.path.join("root", "policy_collect"), 3, "collect"),
        ("b", 2, os.path.join("root", "eval"), 3, "eval"),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_steps": 5}, [2, 6]),
        ({"max_steps": 9, "min_collect_eval_step": 3}, [6, 9]),
        ({"max_steps": 2, "init_with_random_variables": True}, [0, 2]),
        ({"timeout_secs": 1}, [2, 6, 9]),
    ],
)
def test_each_newer_policy_is_run_once(options, expected):
    calls = runs([-1, 2, 2, 2, 6, 9], continuous=True, **options)
    assert [call[3] for call in calls[::2]] == expected


def test_no_policy_at_all_is_an_error():
    with pytest.raises(ExportError, match="found none"):
        runs([], timeout_secs=0)
    with pytest.raises(ConfigError, match="root_dir"):
        runs([1], root_dir="")


def test_evaluations_can_leave_a_gif(tmp_path):
    collect_eval_loop(
        None, Offset(), RandomPolicy, 0, 1, None, tmp_path, record_eval_env_video=True
    )
    assert (tmp_path / "eval/reports/eval_gs0_t0.gif").exists()


CONFIG = """
import lockstep
import tests.support.worlds
linear_model.gain = 0.0
default_create_optimizer_fn.learning_rate = 0.025

train_eval_model.t2r_model = @linear_model()
train_eval_model.model_dir = "run"
train_eval_model.input_generator_train = @DefaultRecordInputGenerator()
train_eval_model.create_exporters_fn = @create_default_exporters
train_eval_model.model_summaries = False
train_eval_model.jit_compile = False
train_eval_model.max_train_steps = 60
train_eval_model.save_checkpoints_steps = 20
train_eval_model.train_hook_builders = [@lockstep.Lockstep()]
DefaultRecordInputGenerator.file_patterns = "rollouts/policy_collect"

collect_eval_loop.collect_env = @Offset()
collect_eval_loop.eval_env = @Offset()
collect_eval_loop.policy_class = @OUExploreRegressionPolicy
collect_eval_loop.num_collect = 4
collect_eval_loop.num_eval = 8
collect_eval_loop.continuous = True
collect_eval_loop.max_steps = 60
collect_eval_loop.poll_secs = 0.2
OUExploreRegressionPolicy.predictor = @ExportedSavedModelPredictor()
ExportedSavedModelPredictor.export_dir = "run/export/latest"
run_env.seed = 0
"""

LOCKSTEP = '''
import os, time, gin
from tensor2robot.training import Hook

@gin.configurable
class Lockstep(Hook):
    """Holds the trainer back until the collector has evaluated the first export."""

    def after_steps(self, run, step, loss):
        while step > 20 and not os.path.exists("rollouts/eval/reports/eval_gs20_t0.json"):
            time.sleep(0.1)
'''


@pytest.mark.slow
def test_a_collector_picks_up_the_policies_of_a_trainer_in_another_process(tmp_path, monkeypatch):
    import tensor2robot as t2r
    from tensor2robot.rollouts import DemonstrationPolicy, run_env
    from tests.support.worlds import linear_model

    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.gin").write_text(CONFIG)
    (tmp_path / "lockstep.py").write_text(LOCKSTEP)
    env, data = Offset(), "rollouts/policy_collect"
    run_env(env, DemonstrationPolicy(env), root_dir=data, num_episodes=10, t2r_model=linear_model())

    def start(module, *arguments):
        command = [sys.executable, "-m", f"tensor2robot.bin.{module}", *arguments]
        return subprocess.Popen(
            [*command, "--gin_configs", "config.gin"], env={**os.environ, "PYTHONPATH": str(ROOT)}
        )

    processes = [start("run_collect_eval", "--root_dir", "rollouts"), start("run_t2r_trainer")]
    try:
        deadline = time.monotonic() + 600
        while (codes := [process.poll() for process in processes]) != [0, 0]:
            assert not any(codes) and time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("rollouts/eval/reports/*")]
    rewards = {report["global_step"]: report["metrics"]["reward"]["mean"] for report in reports}
    assert (min(rewards), max(rewards)) == (20, 60)
    assert rewards[60] > rewards[20] / 2
    assert len(list(t2r.read_episodes(data))) == 10 + 4 * len(rewards)
