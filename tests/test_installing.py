"""The install lines, as a user would type them. They need the package index."""

import shlex
import shutil
import subprocess
import sys
import venv

import numpy as np
import pytest

import tensor2robot as t2r
from tests.support.docs import ROOT, code_blocks

pytestmark = pytest.mark.install

# What each extra brings. An extra must leave those before it, and the base, in working order.
MODULES = {
    "": "mujoco matplotlib.figure tensor2robot.research.pose_env tensor2robot.training",
    "lite": "ai_edge_litert.interpreter",
    "onnx": "onnxruntime tf2onnx",
    "serve": "msgpack websockets",
    "lerobot": "av huggingface_hub pyarrow.parquet",
    "hdf5": "h5py",
    "zarr": "imagecodecs zarr",
    "rosbag": "rosbags.highlevel",
    "video": "av",
    "language": "huggingface_hub onnxruntime tokenizers",
    "pretrained": "huggingface_hub safetensors",
    "metaworld": "metaworld",
    "pusht": "gym_pusht.envs",
    "estimator": "tensor2robot.training.estimator",
}
LINES = [
    shlex.split(line, comments=True)
    for line in code_blocks("../README.md", "console")[2].splitlines()
]


def extras_of(words):
    return words[-1].strip(".[]").split(",")


@pytest.fixture
def python(tmp_path):
    """Runs Python in a new environment, in a copy of the checkout."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "exports")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    venv.create(tmp_path / "env", with_pip=True)

    def run(*words):
        command = [tmp_path / "env/bin/python", "-I", *words]  # Isolated: it sees no checkout.
        done = subprocess.run(command, cwd=tmp_path / "source", capture_output=True, text=True)
        assert done.returncode == 0, f"{words}\n{done.stdout}{done.stderr}"

    yield run
    shutil.rmtree(tmp_path / "env")  # It holds gigabytes, and pytest keeps old folders.


def install_in_order(python, lines):
    modules = []
    for words in lines:
        python("-m", *words, "--quiet", "--no-compile")
        modules += [module for extra in extras_of(words) for module in MODULES[extra].split()]
        python("-m", "pip", "check")
        python("-c", f"import {', '.join(modules)}")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Meta-World needs Python 3.11")
def test_each_of_the_readmes_lines_leaves_the_earlier_ones_working(python):
    assert {extra for words in LINES for extra in extras_of(words)} == set(MODULES) - {"estimator"}
    install_in_order(python, LINES)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="TensorFlow 2.15 needs Python 3.11 or 3.10")
def test_the_estimator_extra_leaves_the_base_install_working(python):
    install_in_order(python, [LINES[0], ["pip", "install", ".[estimator]"]])


ON_THE_ROBOT = """
import importlib.util, os, sys
import numpy as np
import tensor2robot as t2r
from tensor2robot.policies import RegressionPolicy

os.chdir(sys.argv[1])
assert not any(map(importlib.util.find_spec, ["tensorflow", "gin", "gymnasium"]))
shown = dict(np.load("shown.npz"))
with t2r.EpisodeWriter("demos") as writer:
    writer.start_episode("new")
    writer.add_steps({**shown, "camera": np.zeros((len(shown["state"]), 8, 8, 3), np.uint8)})
    writer.end_episode()

models = [t2r.load_predictor(at) for at in ("model.tflite", sys.argv[2])]
adapted = [model.adapt_to_episodes("demos") for model in models]
saved = [t2r.load_predictor(at) for at in (adapted[0].save("task.tflite"), "task.onnx")]
observation = {"state": shown["state"][0]}
np.save("actions.npy", [RegressionPolicy(p).sample_action(observation)[0] for p in adapted + saved])
"""


def test_the_robots_line_records_adapts_and_acts_with_no_tensorflow(python, tmp_path):
    (line,) = [b for b in code_blocks("robot.md", "console") if "requirements-robot.txt" in b]
    assert line in (ROOT / "requirements-robot.txt").read_text()
    for command in line.split("&&"):
        python("-m", *shlex.split(command), "--quiet")

    random = np.random.default_rng(0)
    states, actions = (random.normal(size=(6, size)).astype(np.float32) for size in (3, 2))
    np.savez(tmp_path / "shown.npz", state=states, action=actions)
    base = t2r.GeneralRegressionModel({"state": {"shape": [3]}}, {"action": {"shape": [2]}})
    model = t2r.meta_learning.TaskModel(base, learner=t2r.meta_learning.KernelLearner())
    t2r.export_model(model, None, tmp_path / "model.tflite")
    predictor = t2r.load_predictor(t2r.export_model(model, None, tmp_path / "export"))
    task = predictor.adapt({"state": states}, {"action": actions})
    task.save(tmp_path / "task.onnx")
    with t2r.serving.PolicyServer(predictor, port=0) as server:
        python("-c", ON_THE_ROBOT, tmp_path, server.url)

    expected = task.predict({"state": states[0]})["action"]
    np.testing.assert_allclose(np.load(tmp_path / "actions.npy"), [expected] * 4, atol=1e-3)
    command, out = ["-m", "tensor2robot.bin.t2r"], tmp_path / "commanded.tflite"
    python(*command, "adapt", tmp_path / "model.tflite", tmp_path / "demos", "--out", out)
    python(*command, "inspect", out)
