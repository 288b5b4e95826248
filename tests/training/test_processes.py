import contextlib
import os
import random
import signal
import socket
import time

import numpy as np
import pytest

from tensor2robot.checkpoints import latest_checkpoint, list_checkpoints
from tensor2robot.export import list_versions
from tensor2robot.predictors import load_predictor
from tensor2robot.training import create_default_exporters
from tests.support.jobs import STATES, Rows, assert_same_state, saved
from tests.training import processes
from tests.training.processes import exit_code, started, wait_for

pytestmark = pytest.mark.slow


def hidden(folder, prefix):
    return {n for n in (os.listdir(folder) if folder.exists() else ()) if n.startswith(prefix)}


def newest_step(model_dir):
    return getattr(latest_checkpoint(model_dir), "step", -1)


def kill_once(model_dir, moment, delay):
    exports = model_dir / "export"
    folder, prefix = (exports, ".tmp") if moment == "export" else (model_dir, ".partial")
    before, step = hidden(folder, prefix), newest_step(model_dir)
    with started(processes.job_that_saves_often, model_dir, moment == "export") as process:
        if moment == "training":
            wait_for(lambda: newest_step(model_dir) > step, process)
        elif moment != "start":
            wait_for(lambda: hidden(folder, prefix) - before, process)
        time.sleep(delay)
        assert process.is_alive()


def test_twenty_kills_lose_nothing(tmp_path):
    model_dir, draws = tmp_path / "killed", random.Random(0)
    delays = {"start": 0.5, "training": 0.2, "checkpoint": 0.002, "export": 1.0}
    moments = ["start"] * 3 + ["training"] * 6 + ["checkpoint"] * 7 + ["export"] * 4
    steps, loaded = [], set()
    for moment in draws.sample(moments, len(moments)):
        kill_once(model_dir, moment, draws.uniform(0, delays[moment]))
        steps.append(max([saved(c).step for c in list_checkpoints(model_dir)], default=-1))
        for version in set(list_versions(model_dir / "export")) - loaded:
            outputs = load_predictor(version).predict({"state": STATES})
            assert np.isfinite(outputs["inference_output"]).all()
            loaded.add(version)
    assert steps == sorted(steps) and len(set(steps)) > 5

    for folder in (model_dir, tmp_path / "unbroken"):
        processes.random_job(folder, steps[-1] + 5)
    assert_same_state(model_dir, tmp_path / "unbroken")
    assert not hidden(model_dir, ".partial")


def assert_close_state(first_dir, second_dir):
    first, second, start = saved(first_dir), saved(second_dir), saved(second_dir / "model.ckpt-0")
    assert first.step == second.step == 20
    assert np.abs(second.variables["dense/kernel"] - start.variables["dense/kernel"]).max() > 0.02
    for part in ("variables", "averages"):
        for path, value in getattr(second, part).items():
            if not path.endswith("moving_variance"):  # Each replica pools only its own tasks.
                np.testing.assert_allclose(
                    getattr(first, part)[path], value, atol=1e-5, err_msg=path
                )


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (processes.meta_job, {}),
        (processes.dense_job, {"jit_compile": True, "model_summaries": True}),
    ],
    ids=["maml", "xla"],
)
def test_two_devices_match_one(tmp_path, job, options):
    with started(processes.on_two_devices, job, tmp_path / "two", options) as process:
        job(tmp_path / "one")
        assert exit_code(process) == 0
    assert_close_state(tmp_path / "two", tmp_path / "one")


def test_what_replicas_cannot_share_is_refused(tmp_path):
    with started(processes.on_two_devices, processes.unshareable_jobs, tmp_path, {}) as process:
        assert exit_code(process) == 0


@contextlib.contextmanager
def two_workers(model_dir, second_signal=None, **options):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        ports = [first.getsockname()[1], second.getsockname()[1]]
    with (
        started(processes.worker, model_dir, ports, 0, None, options) as chief,
        started(processes.worker, model_dir, ports, 1, second_signal, options) as other,
    ):
        yield chief, other


def test_two_workers_survive_a_kill_and_a_sigterm_and_match_one_process(tmp_path):
    model_dir = tmp_path / "two"
    with two_workers(model_dir, signal.SIGKILL, save_checkpoints_steps=4) as (chief, other):
        assert exit_code(other) == -signal.SIGKILL
        assert exit_code(chief) == 1
    assert "Lost another worker" in (tmp_path / "error-0.txt").read_text()
    assert saved(model_dir).step == 8

    with two_workers(model_dir, signal.SIGTERM, seed=None) as workers:
        assert [exit_code(worker) for worker in workers] == [128 + signal.SIGTERM] * 2
    assert saved(model_dir).step == 10

    options = {"evaluation": Rows(), "create_exporters_fn": create_default_exporters}
    with two_workers(model_dir, **options) as workers:
        assert [exit_code(worker) for worker in workers] == [0, 0]
    processes.dense_job(tmp_path / "one")
    assert_close_state(model_dir, tmp_path / "one")
    assert len(list(model_dir.glob("events.*"))) == 3, "only the chief writes"
    assert load_predictor(model_dir / "export/best").global_step == 20
