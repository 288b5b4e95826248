"""A remote predictor is a predictor like any other, and outlives its server."""

import concurrent.futures
import gc
import os
import shutil
import threading
import time
import weakref

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import ConfigError, ExportError, NonFiniteError, RemoteError, SpecError
from tensor2robot.policies import RegressionPolicy
from tensor2robot.predictors import RemotePredictor
from tensor2robot.predictors.local import VersionedPredictor
from tests.support.served import Toy, patiently


def connect(server, **options):
    return RemotePredictor(server.url, **{"deadline": 60, **options})


def port_of(server):
    return int(server.url.rpartition(":")[2])


def assert_same(remote, local, query):
    np.testing.assert_equal(remote.predict(query), local.predict(query))


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def test_it_adapts_adds_and_drops_as_a_local_predictor_does(serve, kernel, caplog):
    local = t2r.load_predictor(kernel.first)
    remote = t2r.load_predictor(serve(local, max_message_mb=0.001).url)  # Tasks go in pieces.
    assert (remote.feature_specs, remote.episode_window) == (
        local.feature_specs,
        local.episode_window,
    )
    assert (remote.can_adapt, remote.global_step) == (True, 1)
    samples = {"state": np.ones((2, 2))}, {"action": np.ones((2, 3, 2))}
    for teach in [
        lambda task: task.adapt(),
        lambda task: task.adapt_to_episodes(kernel.left[:2]),
        lambda task: task.add_episodes(kernel.right[2:]),
        lambda task: task.add(*samples),
        lambda task: task.drop(0),
    ]:
        remote, local = teach(remote), teach(local)
        assert_same(remote, local, kernel.query)
        assert_same(remote, local, {"state": np.ones((4, 2))})
        assert remote.report == local.report
        assert list(map(str, remote.demonstrations)) == list(map(str, local.demonstrations))
    actions = [RegressionPolicy(task).SelectAction([1, 2]) for task in (remote, local)]
    np.testing.assert_array_equal(*actions)
    assert not caplog.text
    remote.adapt(*samples)
    assert "without this task's 3 demonstration(s)" in caplog.text


def test_it_raises_what_a_local_predictor_raises_and_goes_on(serve):
    toy = Toy()
    remote, echo = connect(serve(toy)), toy.function

    def overflow(batch):
        raise NonFiniteError("Output 'action'")

    with pytest.raises(SpecError, match="state: missing"):
        remote.predict({"stat": [1, 2]})
    with pytest.raises(ExportError, match="does not adapt"):
        remote.adapt()
    toy.function = overflow
    with pytest.raises(NonFiniteError, match="Output 'action'"):
        remote.predict({"state": [1, 2]})
    toy.function = echo
    action = remote.predict({"state": [1, 2], "ignored": object()})["inference_output"]
    assert action.tolist() == [1, 2] and action.flags.writeable
    remote.close()
    assert remote.model_version == -1
    with pytest.raises(ExportError, match="is closed"):
        remote.predict({"state": [1, 2]})


def test_text_and_long_samples_arrive_unchanged(serve):
    features = {"words": {"shape": [], "dtype": "string"}, "scan": {"shape": [5000]}}
    remote = connect(serve(Toy(lambda batch: batch, features)))
    outputs = remote.predict({"words": b"ends in\0", "scan": np.arange(5000)})
    assert outputs["words"].item() == b"ends in\0"
    np.testing.assert_array_equal(outputs["scan"], np.arange(5000))


def test_each_client_has_its_own_noise(serve):
    def noise(batch):
        return {"inference_output": next(reversed(batch.values()))}

    server = serve(Toy(noise, noise_shape=[2]))
    first, second = (t2r.load_predictor(server.url, seed=3) for _ in range(2))
    drawn = [p.predict({"state": [0, 0]})["inference_output"] for p in (first, first, second)]
    expected = np.random.default_rng(3).standard_normal((2, 2), np.float32)
    np.testing.assert_array_equal(drawn, expected[[0, 1, 0]])


def test_clients_keep_their_own_tasks_through_a_swap_with_no_failed_call(serve, kernel, tmp_path):
    path = shutil.copy(kernel.first, tmp_path / "model.tflite")

    def run(remote, episodes):
        old, new = (
            t2r.load_predictor(version).adapt_to_episodes(episodes).predict(kernel.query)["action"]
            for version in (kernel.first, kernel.second)
        )
        task, seen = remote.adapt_to_episodes(episodes), []
        np.testing.assert_array_equal(task.predict(kernel.query)["action"], old)
        ready.wait(60)
        wait_until(
            lambda: seen.append(task.predict(kernel.query)["action"]) or task.global_step == 2
        )
        assert all(np.array_equal(action, old) or np.array_equal(action, new) for action in seen)
        np.testing.assert_array_equal(task.predict(kernel.query)["action"], new)
        assert not np.allclose(old, new)

    def publish():
        os.replace(shutil.copy(kernel.second, tmp_path / "new"), path)

    ready = threading.Barrier(2, publish)
    with t2r.load_predictor(path, follow=True, poll_secs=0.02) as served:
        server = serve(served)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(run, [connect(server), connect(server)], [kernel.left, kernel.right]))
        assert not served.demonstrations


def test_a_served_task_is_taught_further_and_saved_by_the_client(serve, kernel, tmp_path):
    export = t2r.load_predictor(kernel.first)
    first = export.adapt_to_episodes(kernel.left[:1])
    server = serve(t2r.load_predictor(first.save(tmp_path / "a.tflite", keep_demonstrations=True)))
    task = connect(server).add_episodes(kernel.left[1:])
    assert_same(connect(server), first, kernel.query)
    for name in ("task.tflite", "folder"):
        task.save(tmp_path / name, keep_demonstrations=True)
        saved = t2r.load_predictor(tmp_path / name)
        assert len(saved.demonstrations) == 3
        assert_same(saved, export.adapt_to_episodes(kernel.left), kernel.query)
    frozen = connect(serve(t2r.load_predictor(task.save(tmp_path / "frozen.tflite"))))
    with pytest.raises(ExportError, match="frozen policy"):
        frozen.add_episodes(kernel.left)


def test_a_task_that_is_let_go_is_freed_on_the_server(serve, kernel, monkeypatch):
    tasks, adapt = weakref.WeakSet(), VersionedPredictor.adapt_to_demonstrations

    def noted(self, demonstrations):
        tasks.add(task := adapt(self, demonstrations))
        return task

    monkeypatch.setattr(VersionedPredictor, "adapt_to_demonstrations", noted)
    task = connect(serve(t2r.load_predictor(kernel.first)))
    for episode in kernel.left:
        task = task.add_episodes([episode])
    wait_until(lambda: len(tasks) == 1 or (gc.collect() and False))
    assert len(next(iter(tasks)).demonstrations) == 3


def test_it_reconnects_with_its_task_but_not_to_another_model(serve, kernel):
    local = t2r.load_predictor(kernel.first)
    server = serve(local)
    remote = connect(server)
    task = remote.adapt_to_episodes(kernel.left)
    server.close()
    with pytest.raises(RemoteError, match="Is `t2r serve` running"):
        task.predict(kernel.query)
    for _ in range(2):  # The second time, it has not noticed that the server went.
        with serve(local, port_of(server)):
            assert_same(task, local.adapt_to_episodes(kernel.left), kernel.query)
    serve(Toy(), port_of(server))
    with pytest.raises(RemoteError, match="now serves another model"):
        remote.predict(kernel.query)


def test_a_late_answer_is_never_returned(serve):
    toy, finish = Toy(), threading.Event()
    remote, echo = connect(serve(toy), deadline=0.5), toy.function
    toy.function = lambda batch: finish.wait(60) and echo(batch)
    with pytest.raises(RemoteError, match="within the deadline"):
        remote.predict({"state": [1, 1]})
    finish.set()
    assert patiently(remote, {"state": [2, 2]})["inference_output"].tolist() == [2, 2]


def test_it_waits_for_a_server_only_as_long_as_it_is_told(serve):
    with serve(Toy()) as server:
        pass
    with pytest.raises(RemoteError, match="Cannot reach"):
        t2r.load_predictor(server.url)
    threading.Timer(0.2, serve, [Toy(), port_of(server)]).start()
    assert t2r.load_predictor(server.url, timeout=60).model_version == 0


def test_bad_arguments_are_refused(serve):
    url = serve(Toy()).url
    for call, message in [
        (lambda: RemotePredictor(url[5:]), "Expected a URL"),
        (lambda: RemotePredictor(url, deadline=0), "deadline"),
        (lambda: RemotePredictor(url, key="two words"), "no spaces"),
        (lambda: t2r.load_predictor(url, follow=True, swap_between_episodes=True), "at once"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
