import threading
from concurrent.futures import Future

import gymnasium as gym
import numpy as np
import pytest

from tensor2robot.errors import ConfigError, NoActionError, RemoteError
from tensor2robot.policies import RegressionPolicy, chunks
from tensor2robot.specs.window import EpisodeWindow
from tests.support.fakes import FunctionPredictor, echo, spec


def planner(chunk=6):
    """Seeing s, it plans s, s + 1, ..., and its novelty is s / 1000."""

    def predict(batch):
        state = batch["state"]
        actions = state[:, None] + np.arange(chunk)[:, None]
        return {"inference_output": actions, "novelty": state[:, 0] / 1000}

    return FunctionPredictor(predict, {"state": spec(1)}, EpisodeWindow(chunk=chunk))


class Clock:
    """Stands in for the thread: a prediction is done `latency` ticks after it was asked for."""

    def __init__(self):
        self.now, self.latency, self.jobs = 0, 2, []

    def submit(self, function, *arguments):
        self.jobs.append((self.now + self.latency, Future(), function, arguments))
        return self.jobs[-1][1]

    def play(self, policy, states):
        actions = []
        for state in states:
            for due, future, function, arguments in self.jobs:
                if due == self.now:
                    try:
                        future.set_result(function(*arguments))
                    except RemoteError as error:
                        future.set_exception(error)
            try:
                actions.append(policy.SelectAction([state]).item())
            finally:
                self.now += 1
        return actions


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(chunks, "ThreadPoolExecutor", lambda *_: clock)
    return clock


@pytest.mark.parametrize("latency", [1, 2, 3])
def test_the_first_action_is_played_and_late_ones_are_skipped(clock, latency):
    clock.latency = latency
    policy = RegressionPolicy(planner(), background=True)
    assert clock.play(policy, range(20)) == pytest.approx(range(20))


def test_replan_every_spaces_the_predictions(clock):
    policy = RegressionPolicy(planner(), background=True, replan_every=4)
    assert clock.play(policy, range(15)) == pytest.approx(range(15))
    assert [call["state"].item() for call in policy.predictor.calls] == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("options", "offsets"),
    [
        ({}, [0, 0, 0, 20, 40, 60, 80, 100]),
        ({"join_steps": 0}, [0, 0, 0, 100, 100, 100, 100, 100]),
        ({"action_space": gym.spaces.Discrete(200)}, [0, 0, 0, 100, 100, 100, 100, 100]),
    ],
)
def test_a_chunk_that_disagrees_fades_in(clock, options, offsets):
    policy = RegressionPolicy(planner(20), background=True, **options)
    actions = clock.play(policy, [0, 101, 102])
    clock.latency = 99
    actions += clock.play(policy, range(103, 108))
    assert actions == pytest.approx(np.arange(8) + offsets)


def test_a_chunk_that_comes_just_in_time_fades_in_from_the_last_action(clock):
    policy = RegressionPolicy(planner(3), background=True)
    assert clock.play(policy, [0, 50, 50, 50]) == pytest.approx([0, 1, 2, 52 - 0.8 * (51 - 2)])


def test_it_holds_when_the_actions_run_out_and_never_plays_a_stale_chunk(clock, caplog):
    clock.latency = 5
    policy = RegressionPolicy(planner(3), background=True, hold="last", join_steps=0)
    assert clock.play(policy, [0, 500, 2, 2, 2, 2]) == [0, 1, 2, 2, 2, 2]
    assert policy.status == "waiting"
    # The chunk for 500 is dropped. The next was asked for at rest, so it plays from its start.
    assert clock.play(policy, [70, 2, 2, 2, 2, 2, 2]) == [2, 2, 2, 2, 2, 70, 71]
    assert policy.status == "acting" and caplog.text.count("The actions ran out") == 1


def test_with_no_way_to_hold_it_stops(clock):
    clock.latency = 9
    policy = RegressionPolicy(planner(2), background=True)
    assert clock.play(policy, [0, 1]) == [0, 1]
    with pytest.raises(NoActionError, match="ran out"):
        clock.play(policy, [2])


def test_a_failure_in_the_background_is_raised_and_drops_the_plan(clock):
    def fail(batch):
        raise RemoteError("the server is gone")

    policy = RegressionPolicy(planner(), background=True)
    clock.play(policy, [0, 1])
    working, policy.predictor.function = policy.predictor.function, fail
    with pytest.raises(RemoteError, match="gone"):
        clock.play(policy, [2, 3])
    policy.predictor.function = working
    assert clock.play(policy, [40]) == [40]


def test_a_new_episode_never_gets_the_old_ones_chunk(clock):
    policy = RegressionPolicy(planner(), background=True)
    clock.play(policy, [0, 1])
    policy.reset()
    assert clock.play(policy, range(50, 56)) == pytest.approx(range(50, 56))


def test_an_unsure_chunk_stops_the_one_that_is_playing(clock):
    policy = RegressionPolicy(planner(), background=True, max_novelty=1, hold="zero", join_steps=1)
    assert clock.play(policy, [0, 5000, 0, 10, 0, 0, 0]) == [0, 1, 2, 0, 0, 5, 11]


def test_steps_go_on_while_a_real_thread_predicts():
    predictor, started, finish = planner(), threading.Event(), threading.Event()
    policy = RegressionPolicy(predictor, background=True)
    assert policy.SelectAction([0]) == 0
    plan, threads = predictor.function, []

    def slow(batch):
        threads.append(threading.current_thread())
        started.set()
        assert finish.wait(60)
        return plan(batch)

    predictor.function = slow
    assert policy.SelectAction([1]) == 1 and started.wait(60)
    assert [policy.SelectAction([step]).item() for step in (2, 3)] == [2, 3]
    finish.set()
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.parametrize(
    ("predictor", "options", "message"),
    [
        (echo(), {"background": True}, "need action chunks"),
        (planner(), {"background": True, "blend": 0}, "join_steps joins"),
        (planner(), {"join_steps": 2}, "join_steps joins"),
        (planner(), {"background": True, "join_steps": -1}, "0 or more"),
    ],
)
def test_unusable_settings_are_refused(predictor, options, message):
    with pytest.raises(ConfigError, match=message):
        RegressionPolicy(predictor, **options).SelectAction([0])
