import functools
import logging
import math

import numpy as np
import pytest

from tensor2robot.errors import ConfigError
from tensor2robot.export import list_versions
from tensor2robot.predictors import load_predictor
from tensor2robot.training import (
    BestExporter,
    GoldenValuesHookBuilder,
    OperativeGinConfigLoggerHookBuilder,
    TD3Hooks,
    VariableLoggerHook,
    add_golden_tensor,
    create_default_exporters,
    create_valid_result_larger,
    create_valid_result_smaller,
)
from tests.support.jobs import (
    ACTIONS,
    STATES,
    Events,
    Rows,
    by_hand,
    kernel,
    linear,
    loss_of,
    saved,
    train,
)
from tests.support.toys import Reach


def steps_in(export_dir):
    return [load_predictor(version).global_step for version in list_versions(export_dir)]


def test_the_best_export_follows_the_chosen_set_across_a_restart(tmp_path):
    # Training moves towards "near", and passes the best weights for "halfway" on its way.
    sets = {"near": Rows(), "halfway": Rows(STATES, STATES @ by_hand(2)[-1].astype(np.float32))}
    exporters = functools.partial(
        create_default_exporters, valid_eval_name="halfway", exports_to_keep=1
    )
    for steps in (2, 4):
        train(linear(), tmp_path, steps, evaluation=sets, create_exporters_fn=exporters)
    assert steps_in(tmp_path / "export/best") == [2]
    assert steps_in(tmp_path / "export/latest") == [4]


def test_exports_have_averaged_weights_and_training_keeps_its_own(tmp_path):
    hooks = TD3Hooks(tmp_path / "now", tmp_path / "lagged", save_secs=0, num_versions=1)
    train(linear(use_avg_model_params=True), tmp_path, 2, hooks=[hooks], steps_per_call=1)

    np.testing.assert_allclose(kernel(tmp_path), by_hand(2)[-1], atol=1e-6)
    for name, step in (("now", 2), ("lagged", 1)):
        (version,) = list_versions(tmp_path / name)
        predictor = load_predictor(version)
        average = saved(tmp_path / f"model.ckpt-{step}").averages["dense/kernel"]
        outputs = predictor.predict({"state": STATES})["inference_output"]
        np.testing.assert_allclose(outputs, STATES @ average, atol=1e-6)
        assert predictor.global_step == step


def test_comparisons_take_any_metric_and_never_a_nan():
    larger, smaller = create_valid_result_larger("success"), create_valid_result_smaller()
    assert larger(None, {"success": 0.0}) and larger({"success": 0.1}, {"success": 0.2})
    assert not larger({"success": 0.2}, {"success": 0.2})
    assert smaller({"loss": 2.0}, {"loss": 1.0}) and not smaller({"loss": 1.0}, {"loss": 2.0})
    assert not smaller(None, {"loss": math.nan})
    with pytest.raises(ConfigError, match="Did you mean 'successes'"):
        larger(None, {"loss": 1.0, "successes": 1.0})


@pytest.mark.parametrize("name", [None, "tset"])
def test_a_best_exporter_without_a_known_set_is_refused_before_training(tmp_path, name):
    hooks, sets = [BestExporter(valid_eval_name=name)], {"valid": Rows(), "test": Rows()}
    with pytest.raises(ConfigError, match=r"expected one of \['valid', 'test'\]"):
        train(linear(), tmp_path, 5, hooks=hooks, evaluation=sets)


def test_golden_values_hold_every_steps_loss_and_tensors(tmp_path):
    class Golden(Reach):
        def model_train_fn(self, features, *args):
            add_golden_tensor(features.state, "state")
            return super().model_train_fn(features, *args)

    train(linear(cls=Golden), tmp_path, 3, hooks=[GoldenValuesHookBuilder()], jit_compile=True)
    golden = np.load(tmp_path / "golden_values.npz")
    states, actions = STATES[:12].reshape(3, 4, 3), ACTIONS[:12].reshape(3, 4, 2)
    np.testing.assert_equal(golden["step"], [1, 2, 3])
    np.testing.assert_equal(golden["state"], states)
    np.testing.assert_allclose(
        golden["loss"], list(map(loss_of, by_hand(2), states, actions)), 1e-5
    )


def test_a_hook_can_ask_for_a_checkpoint_and_for_the_end(tmp_path, caplog):
    asks = {2: lambda run: run.request_checkpoint(), 5: lambda run: run.request_stop()}
    events = Events(every_steps=1, at=asks)
    hooks = [events, VariableLoggerHook(), OperativeGinConfigLoggerHookBuilder()]
    with caplog.at_level(logging.INFO, "tensor2robot"):
        result = train(linear(), tmp_path, 100, hooks=hooks, evaluation=Rows())
    assert (result.step, events.checkpoints, list(events.evaluations)) == (5, [0, 2, 5], [5])
    assert f"Step 2, dense/kernel: mean {by_hand(2)[-1].mean():.4g}" in caplog.text
    assert caplog.text.count("# Parameters for train_eval_model") == 1


@pytest.mark.parametrize(("hook", "message"), [(Events, "parentheses"), (print, "Expected a ten")])
def test_what_is_no_hook_is_refused(tmp_path, hook, message):
    with pytest.raises(ConfigError, match=message):
        train(linear(), tmp_path, 1, hooks=[hook])
