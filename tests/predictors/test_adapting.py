import concurrent.futures
import json
import subprocess
import sys

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.checkpoints import save_model
from tensor2robot.errors import DataError, ExportError, NonFiniteError, SpecError

OUT = "inference_output"


def first(arrays, count):
    return {key: value[:count] for key, value in arrays.items()}


def by_the_model(model, task, count):
    state = model.adapt_fn(first(task.features, count), first(task.labels, count))
    return model.act_fn(state, task.queries)[OUT].numpy()


def whole_task(task, count):
    condition = {"features": first(task.features, count), "labels": first(task.labels, count)}
    return {"condition": condition, "inference": {"features": task.queries}}


@pytest.mark.both_engines
@pytest.mark.parametrize("count", [0, 1, 6])
def test_adapt_then_act_equals_serving_default_and_the_model(maml, task, count):
    adapted = maml.predictor.adapt(first(task.features, count), first(task.labels, count))
    found = adapted.predict(task.queries)[OUT]
    np.testing.assert_allclose(
        found, maml.predictor.predict(whole_task(task, count))[OUT], atol=1e-5
    )
    np.testing.assert_allclose(found, by_the_model(maml.model, task, count), atol=1e-5)


@pytest.mark.slow
def test_they_are_equal_in_a_process_that_has_no_model_code(maml, task, tmp_path):
    script = """if True:
        import json, sys, tensorflow as tf
        path, arrays = sys.argv[1], json.loads(sys.argv[2])
        x, y, queries = map(tf.constant, arrays)
        loaded = tf.saved_model.load(path)
        adapted = loaded.signatures["adapt"](**{"features/state": x, "labels/action": y})
        state = {key: value for key, value in adapted.items() if key.startswith("state/")}
        acted = loaded.signatures["act"](**state, **{"features/state": queries})
        at_once = loaded.signatures["serving_default"](**{
            "condition/features/state": x[None],
            "condition/labels/action": y[None],
            "inference/features/state": queries[None],
        })
        assert "tensor2robot" not in sys.modules
        outputs = acted["inference_output"], at_once["inference_output"][0]
        print(json.dumps([output.numpy().tolist() for output in outputs]))
    """
    arrays = [task.features["state"], task.labels["action"], task.queries["state"]]
    command = [sys.executable, "-c", script, maml.path, json.dumps([a.tolist() for a in arrays])]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    expected = by_the_model(maml.model, task, 6)
    np.testing.assert_allclose(json.loads(printed), [expected, expected], atol=1e-5)


def test_adapting_changes_nothing_and_starts_from_the_trained_weights(maml, task):
    before = maml.predictor.adapt().predict(task.queries)[OUT]
    adapted = maml.predictor.adapt(task.features, task.labels)
    after = adapted.predict(task.queries)[OUT]
    assert np.abs(after - before).max() > 0.05
    np.testing.assert_array_equal(adapted.adapt().predict(task.queries)[OUT], before)
    np.testing.assert_array_equal(adapted.predict(task.queries)[OUT], after)
    assert (list(adapted.feature_specs), adapted.global_step) == (["state"], 5)
    assert (adapted.report["best_step"], adapted.report["diverged"]) == (1, False)


def test_a_task_that_diverges_is_refused(maml, task):
    predictor = maml.predictor
    with pytest.raises(NonFiniteError, match="labels/action"):
        predictor.adapt(task.features, {"action": task.labels["action"] * np.nan})
    with pytest.raises(DataError, match="Adapting diverged"):
        predictor.adapt(task.features, {"action": task.labels["action"] * 1e30})


def test_mistakes_are_explained(maml, plain, task):
    with pytest.raises(SpecError, match=r"call predictor\.adapt"):
        maml.predictor.predict(task.queries)
    with pytest.raises(SpecError, match="labels/action: missing"):
        maml.predictor.adapt(task.features)
    with pytest.raises(SpecError, match="features/state has 6, labels/action has 1"):
        maml.predictor.adapt(task.features, first(task.labels, 1))
    with pytest.raises(SpecError, match="one number of samples"):
        maml.predictor.predict({**whole_task(task, 6), "condition/labels/action": [[0, 0]]})
    with pytest.raises(ExportError, match="does not adapt"):
        t2r.load_predictor(plain[0]).adapt(task.features, task.labels)


@pytest.mark.both_engines
@pytest.mark.parametrize("format", ["savedmodel", "litert"])
def test_saving_freezes_the_tasks_policy(maml, task, tmp_path, format):
    adapted = maml.predictor.adapt(task.features, task.labels)
    adapted.save(tmp_path, format)
    frozen = t2r.load_predictor(tmp_path)
    found, expected = (p.predict(task.queries)[OUT] for p in (frozen, adapted))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert (frozen.can_adapt, frozen.global_step, frozen.report) == (False, 5, adapted.report)
    with pytest.raises(ExportError, match="frozen policy"):
        frozen.adapt()


@pytest.mark.both_engines
@pytest.mark.parametrize("count", [0, 1, 2, 6])
def test_anil_adapts_inside_litert_on_any_number_of_samples(anil, task, count, tmp_path):
    predictor = t2r.load_predictor(anil.paths[1])
    adapted = predictor.adapt(first(task.features, count), first(task.labels, count))
    saved = t2r.load_predictor(adapted.save(tmp_path / "task.tflite")) if count else adapted
    for policy in (adapted, saved):
        found = policy.predict(task.queries)[OUT]
        np.testing.assert_allclose(found, by_the_model(anil.model, task, count), atol=1e-4)
    assert adapted.report["best_step"] == 2 or not count


@pytest.mark.parametrize("kind", ["savedmodel", "litert"])
def test_threads_adapt_and_predict_without_mixing_their_tasks(maml, anil, task, kind):
    predictor = maml.predictor if kind == "savedmodel" else t2r.load_predictor(anil.paths[0])

    def work(count):
        adapted = predictor.adapt(first(task.features, count), first(task.labels, count))
        return [adapted.predict(first(task.queries, count))[OUT].tolist() for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(1, 7))) == [work(count) for count in range(1, 7)]


@pytest.mark.estimator
def test_an_estimators_graph_freezes_and_converts_too(anil, task, tmp_path):
    from tensor2robot.training.estimator import export_saved_model

    save_model(anil.model, tmp_path / "run", 4)
    predictor = t2r.load_predictor(
        export_saved_model(anil.model, tmp_path / "run", tmp_path / "v1")
    )
    adapted = predictor.adapt(task.features, task.labels)
    learner = t2r.load_predictor(predictor.save(tmp_path / "learner.tflite"))
    for policy in (
        t2r.load_predictor(adapted.save(tmp_path / "frozen")),
        t2r.load_predictor(adapted.save(tmp_path / "frozen.tflite")),
        learner.adapt(task.features, task.labels),
    ):
        found = policy.predict(task.queries)[OUT]
        np.testing.assert_allclose(found, by_the_model(anil.model, task, 6), atol=1e-4)
