import concurrent.futures
import dataclasses
import gc
import shutil
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.export import Bundle, prune_versions
from tests.support.toys import Reach

OUT = "inference_output"
STATE = {"state": np.float32([1, 2, 3])}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def publish(source, folder, number, damage=None):
    partial = Path(shutil.copytree(source, folder / "partial"))
    if damage:
        damage(partial)
    partial.rename(folder / str(number))


def cut_largest(folder):
    path = max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    path.write_bytes(path.read_bytes()[:-200])


def flip_a_weight(folder):
    path = next(p for pattern in ("*.tflite", "variables.data*") for p in folder.rglob(pattern))
    data = bytearray(path.read_bytes())
    data[20] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize(
    "kind", ["adapted litert", pytest.param("savedmodel", marks=pytest.mark.slow)]
)
def test_fifty_swaps_some_broken_fail_no_call_at_30_hz(
    kind, request, plain, task, tmp_path, caplog
):
    def load(path, **options):
        predictor = t2r.load_predictor(path, **options)
        return predictor if kind == "savedmodel" else predictor.adapt(task.features, task.labels)

    sources = plain if kind == "savedmodel" else request.getfixturevalue("anil").paths
    allowed = {tuple(load(path).predict(STATE)[OUT]) for path in sources}
    publish(sources[0], tmp_path, 0)
    seen, stop = [], threading.Event()

    def control():
        while not stop.wait(1 / 30):
            seen.append(tuple(predictor.predict(STATE)[OUT]))

    broken = range(3, 63, 5)
    with load(tmp_path, follow=True, poll_secs=0.01) as predictor:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            caller = pool.submit(control)
            try:
                for n in range(1, 63):
                    damage = [cut_largest, flip_a_weight][n % 2] if n in broken else None
                    publish(sources[n % 2], tmp_path, n, damage)
                    if damage:
                        wait_for(lambda n=n: f"Skipping {tmp_path / str(n)}." in caplog.text)
                        assert predictor.model_version == n - 1
                    else:
                        wait_for(lambda n=n: predictor.model_version == n)
                    wait_for(lambda calls=len(seen): len(seen) > calls or caller.done())  # noqa: B008
                    prune_versions(tmp_path, 3)
            finally:
                stop.set()
        caller.result()
    assert set(seen) == allowed
    assert len(allowed) == 2
    assert caplog.text.count("Skipping") == len(broken)


def test_a_version_can_wait_for_the_next_episode(anil, task, tmp_path):
    publish(anil.paths[0], tmp_path, 1)
    options = {"follow": True, "poll_secs": 0.01, "swap_between_episodes": True}
    features = {"state": task.features["state"].copy()}
    with t2r.load_predictor(tmp_path, **options).adapt(features, task.labels) as policy:
        features["state"][:] = 0  # A control loop reuses its buffers.
        before = policy.predict(STATE)[OUT]
        publish(anil.paths[1], tmp_path, 2)
        wait_for(lambda: policy._staged is not None)
        np.testing.assert_array_equal(policy.predict(STATE)[OUT], before)
        policy.start_episode()
        expected = t2r.load_predictor(anil.paths[1]).adapt(task.features, task.labels)
        np.testing.assert_array_equal(policy.predict(STATE)[OUT], expected.predict(STATE)[OUT])


def test_a_version_that_cannot_take_the_same_calls_is_skipped(anil, plain, task, tmp_path, caplog):
    def with_window(folder):
        contents = Bundle.read(str(folder / "model.tflite"))
        manifest = dataclasses.replace(contents.manifest, episode_window=t2r.EpisodeWindow(chunk=2))
        dataclasses.replace(contents, manifest=manifest).write(str(folder / "model.tflite"))

    publish(anil.paths[0], tmp_path, 1)
    policy = t2r.load_predictor(tmp_path).adapt(task.features, task.labels)
    publish(plain[0], tmp_path, 2)
    assert not policy.restore()
    assert "does not adapt" in caplog.text
    publish(anil.paths[1], tmp_path, 3, with_window)
    assert not policy.restore()
    assert "other episode windows: expected None" in caplog.text
    assert policy.model_version == 1


def test_a_version_that_diverges_on_the_task_is_skipped(anil, task, tmp_path, caplog):
    publish(anil.paths[0], tmp_path, 1)
    policy = t2r.load_predictor(tmp_path).adapt(task.features, task.labels)
    kernel = anil.model.named_variables["dense/kernel"]
    saved = kernel.numpy()
    kernel.assign(saved * 100)
    t2r.export_model(anil.model, None, tmp_path, "litert")
    kernel.assign(saved)
    assert (policy.restore(), policy.model_version) == (False, 1)
    assert "Adapting diverged" in caplog.text


def test_a_version_with_non_finite_outputs_is_skipped(plain, tmp_path, caplog):
    class Broken(Reach):
        def create_export_outputs_fn(self, features, inference_outputs, *args):
            return {OUT: inference_outputs[OUT] / 0}

    publish(plain[0], tmp_path, 1)
    predictor = t2r.load_predictor(tmp_path)
    t2r.export_model(Broken(), None, tmp_path)
    assert (predictor.restore(), predictor.model_version) == (False, 1)
    assert "expected finite values" in caplog.text


def test_one_file_can_be_followed_and_dropped_predictors_are_freed(anil, task, tmp_path):
    path = tmp_path / "policy.tflite"
    first, second = (t2r.load_predictor(source) for source in anil.paths)
    first.save(path)
    predictor = t2r.load_predictor(path, follow=True, poll_secs=0.01)
    thread, old = predictor._follower._thread, weakref.ref(predictor._current.runtime)
    second.save(path)
    expected = second.adapt().predict(STATE)[OUT]
    wait_for(lambda p=predictor: (p.adapt().predict(STATE)[OUT] == expected).all())
    dropped = weakref.ref(predictor.adapt(task.features, task.labels))
    gc.collect()
    wait_for(lambda: dropped() is None and old() is None)
    del predictor
    wait_for(lambda: not thread.is_alive())


def test_a_retired_saved_model_gives_up_its_weights_without_a_collection(plain, tmp_path):
    publish(plain[0], tmp_path, 1)
    predictor = t2r.load_predictor(tmp_path)
    weights = predictor._current.runtime.signatures["serving_default"].function._concrete.variables
    gc.disable()
    try:
        assert sum(weight.numpy().size for weight in weights) == 50
        publish(plain[1], tmp_path, 2)
        assert predictor.restore()
        assert sum(weight.numpy().size for weight in weights) == 0
    finally:
        gc.enable()
