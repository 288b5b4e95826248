import functools
import os
import resource
import shutil
import signal

import keras
import numpy as np
import pytest

from tensor2robot.checkpoints import default_init_from_checkpoint_fn, list_checkpoints
from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.errors import CheckpointError
from tensor2robot.models import default_create_optimizer_fn
from tensor2robot.training import model_dir
from tests.support.jobs import (
    STATES,
    Events,
    Jitter,
    Rows,
    assert_same_state,
    by_hand,
    kernel,
    linear,
    noisy,
    saved,
    train,
)
from tests.support.toys import Reach, mlp


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(linear(), folder, 6, save_checkpoints_steps=3)
    return folder


@pytest.fixture
def run_dir(finished, tmp_path):
    """A run of `linear` with checkpoints of the steps 0, 3 and 6."""
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    "jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["graph", "xla"]
)
def test_a_resumed_run_ends_on_the_same_bits_however_steps_are_grouped(
    tmp_path, test_data, jit_compile
):
    def run(name, steps, **options):
        data = DefaultRecordInputGenerator(
            file_patterns=str(test_data / "reach.tfrecord"), batch_size=4
        )
        train(noisy(), tmp_path / name, steps, data, jit_compile=jit_compile, **options)

    run("unbroken", 40, seed=5)
    run("broken", 13, seed=5, steps_per_call=3)
    run("broken", 40, seed=None)
    assert_same_state(tmp_path / "unbroken", tmp_path / "broken")


def test_the_seed_decides_the_initial_weights(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(Reach(), tmp_path / name, 0, seed=seed)
    assert_same_state(tmp_path / "a", tmp_path / "b")
    assert (kernel(tmp_path / "a") != kernel(tmp_path / "c")).all()


def test_a_finished_run_is_only_evaluated(run_dir):
    events = Events()
    result = train(linear(), run_dir, 4, hooks=[events], evaluation=Rows())
    assert (result.step, events.steps, list(events.evaluations)) == (6, [], [6])


def test_a_resumed_run_takes_a_new_learning_rate(run_dir, caplog):
    train(linear(rate=0.01), run_dir, 9)
    expected = by_hand(9, rate=lambda step: 0.1 if step < 6 else 0.01)[-1]
    np.testing.assert_allclose(kernel(run_dir), expected, atol=1e-6)
    assert not caplog.text


def test_another_optimizer_starts_anew_and_says_so(run_dir, caplog):
    train(linear(create_optimizer_fn=default_create_optimizer_fn), run_dir, 7)
    assert "no state for this Adam" in caplog.text
    np.testing.assert_allclose(kernel(run_dir), by_hand(6)[-1], atol=1e-3)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_before_it_ends_the_run(tmp_path, number, raised):
    handler = signal.getsignal(number)
    events = Events(every_steps=7, at={7: lambda run: signal.raise_signal(number)})
    with pytest.raises(raised):
        train(linear(), tmp_path, 1000, hooks=[events])
    assert saved(tmp_path).step == events.last_step == 7
    assert signal.getsignal(number) == handler


def test_a_hook_that_fails_costs_no_steps(run_dir):
    with pytest.raises(ZeroDivisionError):
        train(linear(), run_dir, 50, hooks=[Events(every_steps=8, at={8: lambda run: 1 / 0})])
    assert saved(run_dir).step == 8


def test_a_damaged_newest_checkpoint_is_named_kept_and_passed_over(run_dir, caplog):
    data = run_dir / "model.ckpt-6.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:10])
    events = Events()
    train(linear(), run_dir, 8, hooks=[events])
    assert f"{data} is damaged" in caplog.text and events.first_step == 3
    assert os.path.getsize(f"{data}.damaged") == 10
    np.testing.assert_allclose(kernel(run_dir), by_hand(8)[-1], atol=1e-6)


def test_a_run_with_no_usable_checkpoint_is_not_started_over(run_dir):
    for index in run_dir.glob("*.index"):
        index.write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is usable"):
        train(linear(), run_dir, 8)
    assert len(list_checkpoints(run_dir)) == 3


def test_a_disk_that_fills_is_named_and_the_older_checkpoints_stay(tmp_path):
    def wide():
        return Reach(lambda: keras.Sequential([keras.layers.Dense(50_000), keras.layers.Dense(2)]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = {3: lambda run: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))}
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write .*model.ckpt-4: File too large"):
            train(wide(), tmp_path, 9, hooks=[Events(1, fill)], save_checkpoints_steps=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved(tmp_path).step == 2
    assert not list(tmp_path.glob(".partial*"))


class Other(Reach):
    pass


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Reach(mlp), r"dense/kernel: expected float32\[3, 8\], found float32\[3, 2\]"),
        (linear(cls=Other), "class: trained with 'Reach', now 'Other'"),
    ],
)
def test_another_models_folder_is_refused_and_left_alone(run_dir, model, cause):
    before = {path.name: path.read_bytes() for path in run_dir.glob("[!.]*")}
    with pytest.raises(CheckpointError, match=f"(?s)from a different model.*{cause}"):
        train(model, run_dir, 10)
    assert before == {path.name: path.read_bytes() for path in run_dir.glob("[!.]*")}


def test_a_folder_in_use_is_refused_until_it_is_free(run_dir):
    in_use = f"in use by another trainer \\(process {os.getpid()} "
    with model_dir.lock(str(run_dir)), pytest.raises(CheckpointError, match=in_use):
        train(linear(), run_dir, 6)
    assert train(linear(), run_dir, 6).step == 6


def test_a_warm_start_begins_at_step_zero_and_yields_to_the_runs_own_checkpoint(run_dir, tmp_path):
    def model():
        start = functools.partial(default_init_from_checkpoint_fn, checkpoint=run_dir)
        return linear(init_from_checkpoint_fn=start)

    train(model(), tmp_path / "new", 0)
    np.testing.assert_equal(kernel(tmp_path / "new/model.ckpt-0"), kernel(run_dir))
    shutil.rmtree(run_dir)
    assert train(model(), tmp_path / "new", 0).step == 0


def test_a_preprocessor_is_fitted_once_and_restored_after_that(tmp_path):
    fits = []

    class Counting(Jitter):
        rows = None
        needs_fit = property(lambda self: self.rows is None)

        def fit(self, batches):
            self.rows = sum(len(features["state"]) for features, _ in batches)
            fits.append(self.rows)

        def get_state(self):
            return {"rows": self.rows}

        def set_state(self, state):
            self.rows = state["rows"]

    for _ in range(2):
        model = linear(preprocessor_cls=Counting)
        train(model, tmp_path, 0)
    assert fits == [len(STATES)] and model.preprocessor.rows == len(STATES)
