"""Recording in any Gymnasium space, how episodes end, and environments that ignore a seed."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from tensor2robot.data import EpisodeWriter, load_episodes
from tensor2robot.policies import RandomPolicy, RegressionPolicy
from tensor2robot.rollouts import run_env, run_episode, run_meta_env
from tests.policies.test_labels import arm
from tests.support.fakes import echo
from tests.support.worlds import Offset

BOX = spaces.Box(-1, 1, (2,))
SPACES = {
    "scalar": spaces.Box(-1, 1, ()),
    "float64": spaces.Box(-np.finfo(float).max / 4, np.finfo(float).max / 4, (2,), np.float64),
    "float16": spaces.Box(-1, 1, (2,), np.float16),
    "int64": spaces.Box(-(2**62), 2**62, (2,), np.int64),
    "bool": spaces.Box(0, 1, (3,), bool),
    "empty": spaces.Box(-1, 1, (0,)),
    "picture": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "board": spaces.Box(0, 255, (9, 9), np.uint8),
    "frames": spaces.Box(0, 255, (4, 20, 20), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "text": spaces.Text(5, min_length=0, charset="aé "),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=BOX), spaces.Tuple([BOX, BOX])]),
    "text_tuple": spaces.Tuple([spaces.Text(3), spaces.Discrete(2)]),
    "reserved": spaces.Dict(action=BOX, task=spaces.Text(3), reward=spaces.Discrete(2)),
    "sequence": spaces.Sequence(BOX),
    "stacked": spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Discrete(3)), stack=True),
    "nested": spaces.Sequence(spaces.Sequence(spaces.Text(3))),
    "one_of": spaces.OneOf([BOX, spaces.Text(3), spaces.Sequence(spaces.Discrete(3))]),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "graph_of_nodes": spaces.Dict(g=spaces.Graph(spaces.Discrete(3), None)),
}


class Sampler(gym.Env):
    """Observes draws from one space, acts in the same, and keeps both."""

    def __init__(self, space):
        self.observation_space = self.action_space = space
        self.seen, self.taken = [], []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.seen = [self.observation_space.sample()]
        return self.seen[0], {}

    def step(self, action):
        self.taken.append(action)
        self.seen.append(self.observation_space.sample())
        return self.seen[-1], 0.5 * (len(self.taken) - 1), False, len(self.taken) == 4, {}


def plain(space, value):
    """A value as lists and dicts."""
    if isinstance(space, spaces.Dict):
        return {key: plain(inner, value[key]) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return list(map(plain, space, value))
    if isinstance(space, spaces.Sequence):
        items = iterate(space.stacked_feature_space, value) if space.stack else value
        return [plain(space.feature_space, item) for item in items]
    if isinstance(space, spaces.OneOf):
        return [value[0], plain(space[value[0]], value[1])]
    if isinstance(space, spaces.Graph):
        return [[] if part is None else part.tolist() for part in value]
    return value if isinstance(value, str) else np.asarray(value).tolist()


def read(space, take, path):
    """The same from a recorded step, by the layout that the manual gives."""

    def items(inner, path):
        return [read(inner, take_row, f"{path}/items") for _ in range(take(f"{path}/count"))]

    take_row = take.rows
    if isinstance(space, spaces.Dict):
        return {key: read(inner, take, f"{path}/{key}") for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return [read(inner, take, f"{path}/{index}") for index, inner in enumerate(space)]
    if isinstance(space, spaces.Sequence):
        return items(space.feature_space, path)
    if isinstance(space, spaces.OneOf):
        index = take(f"{path}/index")
        return [index, read(space[index], take_row, f"{path}/{index}")]
    if isinstance(space, spaces.Graph):
        names = ["nodes", "edges", "edge_links"]
        return [
            items(BOX, f"{path}/{n}") if space.edge_space or n == "nodes" else [] for n in names
        ]
    value = take(path)
    return value.decode() if isinstance(value, bytes) else value


def taker(steps, index):
    def take(path):
        key = path if path in steps else path.replace("observation/", "", 1)
        return steps[key][index : index + 1].tolist()[0]

    def take_row(path):
        return next(rows.setdefault(path, iter(take(path))))

    rows, take.rows, take_row.rows = {}, take_row, take_row
    return take


@pytest.mark.parametrize("name", SPACES)
def test_any_space_is_recorded_and_reads_back_exactly(name, tmp_path):
    env = Sampler(space := SPACES[name])
    run_env(env, root_dir=tmp_path, num_episodes=1, seed=0, num_videos=1)
    (episode,) = load_episodes(tmp_path)
    streams = {"observation": env.seen[:-1], "next/observation": env.seen[1:], "action": env.taken}
    for path, values in streams.items():
        found = [read(space, taker(episode.steps, index), path) for index in range(4)]
        assert found == [plain(space, value) for value in values]
    assert episode.steps["reward"].tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("limit", "ends"), [(2, (False, True)), (3, (True, True)), (4, (True, False))]
)
@pytest.mark.parametrize(
    ("policy", "key"), [(None, "observation"), (RegressionPolicy(echo()), "joints")]
)
def test_a_time_limit_is_told_from_the_tasks_end(limit, ends, policy, key, tmp_path):
    env = gym.wrappers.TimeLimit(Offset(steps=3), limit)
    last = run_episode(env, RandomPolicy(action_space=BOX))[-1]
    assert (last.done, last.terminated, last.truncated) == (True, *ends)
    run_env(env, policy, root_dir=tmp_path, num_episodes=1)
    ((_, steps, *_),) = load_episodes(tmp_path)
    assert (steps["terminated"][-1], steps["truncated"][-1]) == ends
    assert not (steps["terminated"][:-1] | steps["truncated"][:-1]).any()
    np.testing.assert_array_equal(steps[f"next/{key}"], [*steps[key][1:], env.unwrapped.state])


def test_a_policy_that_stops_truncates():
    policy, actions = RandomPolicy(), iter([np.zeros(2), None])
    policy.SelectAction = lambda *_: next(actions)
    (last,) = run_episode(Offset(), policy)
    assert (last.done, last.terminated, last.truncated) == (True, False, True)


def test_the_next_observation_can_be_left_out(tmp_path):
    run_env(Offset(), root_dir=tmp_path, num_episodes=1, record_next=False)
    assert not any(key.startswith("next/") for key in next(load_episodes(tmp_path)).steps)


def test_episodes_join_a_folder_that_was_recorded_without_those_keys(tmp_path, caplog):
    flags = dict.fromkeys(["done", "is_demo", "success"], False)
    with EpisodeWriter(tmp_path) as writer:
        writer.start_episode()
        writer.add_step({"observation": [0.0, 0], "action": [0.0, 0], "reward": 0.0, **flags})
        writer.end_episode()
    run_env(Offset(), root_dir=tmp_path, num_episodes=1)
    assert [len(episode.steps["done"]) for episode in load_episodes(tmp_path)] == [1, 3]
    assert "lack ['terminated', 'truncated', 'next/observation']" in caplog.text


def test_a_flat_action_is_recorded_under_every_label(tmp_path):
    env = Sampler(spaces.Box(-1, 1, (1,)))
    env.action_space = spaces.Box(-20, 20, (3,))
    policy = RegressionPolicy(arm(), output_key=["joints", "gripper"])
    run_env(env, policy, root_dir=tmp_path, num_episodes=1)
    steps = next(load_episodes(tmp_path)).steps
    assert (steps["joints"][0].tolist(), steps["gripper"][0].tolist()) == ([1, 2], [9])


class Unseeded(Offset):
    def reset(self, *, seed=None, options=None):
        self.time, self.state[:] = 0, np.random.default_rng().uniform(-1, 1, 2)
        return self.state, {}


class OldGym(Offset):
    def seed(self, seed):
        self.np_random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize("run", [run_env, run_meta_env])
def test_an_environment_that_ignores_its_seed_is_named(run, caplog):
    run(Offset(), num_episodes=1, seed=0)
    run(Unseeded(), num_episodes=1)
    assert not caplog.text
    run(Unseeded(), num_episodes=1, seed=0)
    assert caplog.text.count("ignores its seed") == 1


def test_an_environment_with_its_own_seed_method_repeats(caplog):
    first, second = (run_env(OldGym(), num_episodes=2, seed=3)["episodes"] for _ in range(2))
    assert first == second and first[0] != first[1] and not caplog.text


def test_recording_rollouts_needs_no_tensorflow(tmp_path):
    script = f"""
import sys
sys.modules["tensorflow"] = None
from tensor2robot.rollouts import make_env, run_env
run_env(make_env("Pendulum-v1", max_episode_steps=2), root_dir={str(tmp_path)!r}, num_episodes=1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert next(load_episodes(tmp_path)).steps["action"].shape == (2, 1)
