"""A checkpoint belongs to the configuration that trained it."""

import dataclasses
import functools
import json
import shutil
import sys

import gin
import keras
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.checkpoints import restore_model, save_model
from tensor2robot.checkpoints.files import write_checkpoint
from tensor2robot.errors import CheckpointError, ConfigError
from tensor2robot.export import list_versions
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.models import GeneralRegressionModel, TPUT2RModelWrapper
from tensor2robot.preprocessors import NormalizingPreprocessor
from tensor2robot.training import BestExporter, predict_from_model, train_eval_model
from tensor2robot.training.model_dir import describe_run, format_run
from tests.support.jobs import (
    ACTIONS,
    STATES,
    Events,
    Rows,
    by_hand,
    linear,
    loss_of,
    saved,
    train,
)
from tests.support.toys import Reach

pytestmark = pytest.mark.both_engines
SPECS = {"state": {"shape": [3]}}, {"action": {"shape": [2]}}


def general(**options):
    return GeneralRegressionModel(*SPECS, [4], **options)


def maml(rate=0.1, **options):
    return MAMLModel(general(), inner_loop=MAMLInnerLoopGradientDescent(rate), **options)


def network(activation):
    return Reach(lambda: keras.Sequential([keras.layers.Dense(2, activation)]))


@gin.configurable
def scaled_loss(labels, predictions, weights=None, scale=1.0):
    return scale * keras.losses.MeanSquaredError()(labels, predictions)


def as_first_release(folder):
    """Takes from a run's folder what that release did not write."""
    contents = saved(folder)
    metadata = {key: value for key, value in contents.metadata.items() if key != "settings"}
    write_checkpoint(folder, dataclasses.replace(contents, metadata=metadata))
    (folder / "training.json").unlink(missing_ok=True)
    shutil.rmtree(folder / "checkpoint_best", ignore_errors=True)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            general,
            lambda: general(activation="tanh"),
            "activation: trained with 'relu', now 'tanh'",
        ),
        (maml, lambda: maml(0.2), "inner_loop.learning_rate: trained with 0.1, now 0.2"),
        (maml, lambda: maml(num_inner_loop_steps=3), "num_inner_loop_steps: trained with 1, now 3"),
        (lambda: network("relu"), lambda: network("tanh"), "dense.activation: trained with relu"),
        (
            lambda: general(loss_function=scaled_loss),
            lambda: general(loss_function=functools.partial(scaled_loss, scale=2)),
            "loss_function.scale: trained with 1, now 2",
        ),
        (
            lambda: general(preprocessor_cls=NormalizingPreprocessor),
            general,
            "preprocessor: trained with NormalizingPreprocessor, now NoOpPreprocessor",
        ),
        (
            lambda: general(episode_window=t2r.EpisodeWindow()),
            general,
            "episode_window: trained with EpisodeWindow, now None",
        ),
    ],
)
def test_another_setting_with_the_same_variables_is_named(tmp_path, first, second, message):
    save_model(first(), tmp_path, 1)
    assert restore_model(first(), tmp_path) == 1
    with pytest.raises(CheckpointError, match=message):
        restore_model(second(), tmp_path)


def test_harmless_changes_and_other_spellings_go_through(tmp_path, caplog):
    save_model(maml(), tmp_path, 1)
    harmless = maml(np.float32(0.1), num_test_inner_loop_steps=9, tasks_per_chunk=2)
    for model in (harmless, general(), TPUT2RModelWrapper(maml())):
        assert restore_model(model, tmp_path) == 1
    save_model(general(loss_function=functools.partial(scaled_loss, scale=2)), tmp_path, 2)
    gin.parse_config(
        "GeneralRegressionModel.loss_function = @a/scaled_loss\na/scaled_loss.scale = 2"
    )
    assert restore_model(general(), tmp_path) == restore_model(maml(), tmp_path) == 2
    assert not caplog.text
    gin.parse_config("a/scaled_loss.scale = 3")
    with pytest.raises(CheckpointError, match="scale: trained with 2, now 3"):
        restore_model(general(), tmp_path)


def test_a_parameter_added_since_training_is_mentioned_only_if_it_is_set(tmp_path, caplog):
    class Model(Reach):
        pass

    save_model(Model(), tmp_path, 1)

    class Model(Reach):
        def __init__(self, gain=1.0):
            super().__init__()

    restore_model(Model(), tmp_path)
    assert not caplog.text
    restore_model(Model(gain=2.0), tmp_path)
    assert "before there was gain, now 2.0" in caplog.text


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "first release"])
def test_no_way_of_using_a_run_drops_its_normaliser(tmp_path, engine, is_old):
    train(general(preprocessor_cls=NormalizingPreprocessor), tmp_path, 1, engine=engine)
    if is_old:
        as_first_release(tmp_path)
    evaluate = functools.partial(train_eval_model, use_continuous_eval=False, engine=engine)
    for use in (
        lambda model: train(model, tmp_path, 1, engine=engine),
        lambda model: evaluate(model, None, Rows(), model_dir=tmp_path),
        lambda model: predict_from_model(model, Rows(), tmp_path, engine=engine),
        lambda model: t2r.export_model(model, tmp_path, tmp_path / "export"),
    ):
        with pytest.raises(CheckpointError, match=r"preprocessor: trained with .*Normalizing"):
            use(general())
    assert restore_model(general(preprocessor_cls=NormalizingPreprocessor), tmp_path) == 1


def test_a_rerun_that_trains_nothing_keeps_the_records_and_says_why(tmp_path, engine, caplog):
    folder = tmp_path / "lr[0.1], größe"
    train(linear(), f"{folder.as_uri()}/", 1, engine=engine)
    train(linear(), folder, 2, evaluation=Rows(), engine=engine)
    kept = {path: path.read_bytes() for path in [*folder.rglob("*.json"), *folder.glob("*.gin")]}
    with pytest.raises(CheckpointError, match=r"learning_rate: trained with 0.1, now 0.5"):
        train(linear(0.5), folder, 2, evaluation=Rows(), engine=engine)
    other = Rows(STATES, 2 * ACTIONS)
    result = train(linear(), folder, 2, Rows(batch_size=2), evaluation=other, engine=engine)

    assert kept == {path: path.read_bytes() for path in kept}
    assert not (folder / "operative_config-2.gin").exists()
    assert "batch_size: trained with 4, now 2" in caplog.text
    loss = pytest.approx(loss_of(by_hand(2)[-1], STATES, 2 * ACTIONS), rel=1e-5)
    rescored = json.loads((folder / "eval/rescored-2.json").read_text())["metrics"]
    assert result.metrics["eval"]["loss"] == rescored["loss"] == loss

    description = describe_run(folder)
    assert description["checkpoints"] == [0, 1, 2] and description["finished"]
    assert f"eval at step 2: loss {loss_of(by_hand(2)[-1]):.4g}"[:-1] in format_run(description)
    assert describe_run(tmp_path) is None


@pytest.mark.parametrize(
    ("is_old", "new_data", "best"),
    [(False, "worse for all", 3), (False, "still best at first", 1), (True, "worse for all", 3)],
)
def test_the_best_export_is_judged_on_todays_data(tmp_path, engine, is_old, new_data, best):
    def run(steps, actions, **options):
        options |= {"evaluation": Rows(STATES, actions.astype(np.float32)), "engine": engine}
        train(linear(), tmp_path, steps, hooks=[BestExporter()], keep_checkpoint_max=1, **options)

    at_first = STATES @ by_hand(1)[-1]
    run(1, at_first)
    if is_old:
        as_first_release(tmp_path)
    run(3, 10 * ACTIONS if new_data == "worse for all" else 0.9 * at_first)
    assert json.loads((tmp_path / "export/best.json").read_text())["step"] == best
    assert len(list_versions(tmp_path / "export/best")) == 1 + (best == 3)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems take only Unicode")
def test_a_folder_whose_name_is_not_utf_8_trains_and_resumes(tmp_path, engine):
    folder = tmp_path / "caf\udce9"
    train(linear(), folder, 1, engine=engine)
    result = train(linear(), folder, 2, evaluation=Rows(), engine=engine)
    assert result.metrics["eval"]["loss"] == pytest.approx(loss_of(by_hand(2)[-1]), rel=1e-5)
    assert list(folder.glob("events.*")) and list(folder.glob("eval/events.*"))


def test_a_step_that_no_reader_would_find_is_never_saved(tmp_path):
    assert save_model(linear(), tmp_path, 1e3).path.endswith("ckpt-1000")
    for step in (-1, 0.5):
        with pytest.raises(ConfigError, match="whole number"):
            save_model(linear(), tmp_path, step)


def test_mistakes_in_hooks_and_a_damaged_record_name_their_fix(tmp_path):
    with pytest.raises(ConfigError, match="create_valid_result_larger"):
        BestExporter(compare_fn="loss")
    with pytest.raises(ConfigError, match="expected an input generator"):
        predict_from_model(linear(), None, tmp_path)
    with pytest.raises(ConfigError, match="every_steps: expected a whole number"):
        train(linear(), tmp_path, 1, hooks=[Events(every_steps=0.5)])
    (tmp_path / "training.json").write_text("{")
    with pytest.raises(CheckpointError, match="you may delete it"):
        describe_run(tmp_path)
