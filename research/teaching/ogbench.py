"""Teaching in a simulator of other people's, with a UR5e that takes joint targets."""

import os
from pathlib import Path
from typing import Any

import gin
import gymnasium
import mujoco
import numpy as np

from tensor2robot.errors import import_extra
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.meta_learning.experiments.trials import save_gif
from tensor2robot.research.teaching import trials
from tensor2robot.research.teaching.rendering import Renderer, simplify_mesh
from tensor2robot.specs import Description, Part
from tensor2robot.teaching import teach

_CUBE, _GOAL, _HALF_WIDTH = np.array([0.425, 0.1, 0.02]), np.array([0.425, -0.1, 0.02]), 0.05
_CAMERAS = {"wrist": "ur5e/robotiq/wrist", "front": "front_pixels"}
_SIDE, _MESH_CELL, _NOISE, _ATTEMPTS = 64, 0.01, 0.1, 50
_MEANING = Description(parts={"action": [Part(7, control="target", observation="joints")]})


class CubeEnv(gymnasium.Env):
    """OGBench's `cube-single`, with a wrist camera added and the arm starting from its home.

    The cube lies anywhere in a square of 10 cm, turned any way, and must reach a fixed goal.

    Attributes:
      cameras: Which are observed, with a new frame once in `frame_skip` steps.
      takes_targets: Whether an action is the six joints' and the gripper's targets. If not, it is
        the expert's move of the hand, and the step's `target` is what that became.
    """

    def __init__(self, horizon: int) -> None:
        os.environ.setdefault("MUJOCO_GL", "osmesa")  # dm_control chooses when it is imported.
        envs = import_extra("ogbench.manipspace.envs.cube_env", "ogbench", "This experiment")
        oracles = import_extra("ogbench.manipspace.oracles.markov.cube_markov", "ogbench", "It")

        class Scene(envs.CubeEnv):  # type: ignore[name-defined]
            def add_objects(self, arena: Any) -> None:
                super().add_objects(arena)
                place = {"pos": (0.07, 0, 0.03), "xyaxes": (0, 1, 0, 0.95, 0, 0.3), "fovy": 80}
                arena.find("body", "ur5e/robotiq/base").add("camera", name="wrist", **place)

            def initialize_arm(self) -> None:
                self._data.qpos[self._arm_joint_ids] = self._home_qpos

        self._env, self._horizon = Scene("single", visualize_info=False), horizon
        self._env.reset(seed=0)
        self._expert, model = oracles.CubeMarkovOracle(env=self._env, min_norm=0.4), self._env.model
        for mesh in range(model.nmesh):
            simplify_mesh(model, mesh, _MESH_CELL)
        model.vis.map.znear = 0.01
        self._renderer = Renderer(model, self._env.data)
        self.cameras, self.frame_skip, self.takes_targets = list(_CAMERAS), 1, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        cube = _CUBE + np.r_[self.np_random.uniform(-_HALF_WIDTH, _HALF_WIDTH, 2), 0]
        task = {"init_xyzs": cube[None], "goal_xyzs": _GOAL[None]}
        self._expert.reset(*self._env.reset(seed=seed, options={"task_info": task}))
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, units = self._env, np.r_[np.ones(6), 255]
        if self.takes_targets:
            env.data.ctrl = action * units
        else:
            env.set_control(np.clip(action, -1, 1))
        mujoco.mj_step(env.model, env.data, round(env.control_timestep() / env.physics_timestep()))
        mujoco.mj_rnePostConstraint(env.model, env.data)
        self._steps += 1
        success = all(env._compute_successes())
        info = {"success": success, "target": env.data.ctrl / units}
        return self._observe(), float(success), success, self._steps >= self._horizon, info

    def get_demonstration(self) -> np.ndarray:
        goal = {"target_block": 0, "target_block_pos": _GOAL, "target_block_yaw": np.zeros(1)}
        info = self._env.compute_ob_info() | {f"privileged/{k}": v for k, v in goal.items()}
        return self._expert.select_action(None, info)

    def render(self) -> Any:
        return self._renderer.render("front", 128)

    def _observe(self) -> dict[str, np.ndarray]:
        if self._steps % self.frame_skip == 0:
            self._frames = {k: self._renderer.render(_CAMERAS[k], _SIDE) for k in self.cameras}
        info = self._env.compute_ob_info()
        joints = np.r_[info["proprio/joint_pos"], info["proprio/gripper_opening"]]
        return {"joints": joints.astype(np.float32), **self._frames}


@gin.configurable
def run_ogbench_teach(
    out: Path,
    seed: int,
    subset: str = "test",
    num_demos: int = 5,
    num_draws: int = 5,
    trials_per_draw: int = 10,
    horizon: int = 120,
) -> runs.Metrics:
    """Every method gets the same demonstrations and the same new layouts."""
    env = CubeEnv(horizon)
    results: dict[str, list[float]] = {}
    for draw in runs.progress(num_draws, "Teaching"):
        demos, layouts = (
            [runs.derive_seed(seed, subset, draw, purpose, number) for number in range(count)]
            for purpose, count in enumerate((_ATTEMPTS, trials_per_draw))
        )
        env.cameras, env.frame_skip, env.takes_targets = list(_CAMERAS), 1, False
        episodes = trials.pick_action(trials.demonstrate(env, demos, num_demos, _NOISE), "target")
        task = teach(episodes, seed=seed, verbose=not draw)
        env.frame_skip, env.takes_targets = task.label_specs["action"].shape[0] or 1, True
        predictors = {
            "success": task,
            "success_blind": teach(episodes, cameras=[], verbose=False),
            "success_cloned": trials.clone(episodes, env.frame_skip, seed, _MEANING),
        }
        for name, predictor in predictors.items():
            env.cameras = [key for key in _CAMERAS if key in predictor.feature_specs]
            is_filmed = name == "success" and not draw
            rollouts = list(trials.try_out(env, predictor, layouts, 2 * is_filmed))
            results.setdefault(name, []).append(float(np.mean([own.success for own in rollouts])))
            if is_filmed:
                save_gif(out / "ogbench_teach.gif", [{"taught": own} for own in rollouts[:2]])
    return runs.summarize_results(results)
