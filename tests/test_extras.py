"""A short test of each extra. `make test-lowest` runs it on the oldest versions that are allowed.

The importers' extras have their own tests, which that target runs too.
"""

import importlib.util

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.data import load_episodes
from tensor2robot.data.importers import import_episodes, read_video

STATES = {"state": np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model, its run's folder, and a predictor of its SavedModel."""
    folder = tmp_path_factory.mktemp("extras")
    model = t2r.GeneralRegressionModel({"state": {"shape": [3]}}, {"action": {"shape": [2]}}, [4])
    batches = t2r.data.DefaultRandomInputGenerator(batch_size=2)
    t2r.train_eval_model(model, batches, max_train_steps=2, model_dir=folder / "run")
    export = t2r.export_model(model, folder / "run", folder / "export")
    return model, folder / "run", t2r.load_predictor(export)


def assert_alike(predictor, expected):
    found, wanted = (each.predict(STATES)["action"] for each in (predictor, expected))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "name"), [("ai_edge_litert", "a.tflite"), ("tf2onnx", "a.onnx")]
)
def test_each_format_predicts_as_the_saved_model_does(trained, tmp_path, module, name):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    model, run, expected = trained
    assert_alike(t2r.load_predictor(t2r.export_model(model, run, tmp_path / name)), expected)


def test_a_server_predicts_as_its_predictor_does(trained):
    pytest.importorskip("websockets")
    with t2r.serving.PolicyServer(trained[2], port=0) as server:
        assert_alike(t2r.load_predictor(server.url), trained[2])


@pytest.mark.parametrize(
    "module", ["huggingface_hub", "matplotlib.figure", "mujoco", "safetensors.numpy", "tokenizers"]
)
def test_what_is_installed_can_be_imported_beside_tensorflow(module):
    if importlib.util.find_spec(module.split(".")[0]) is None:
        pytest.skip(f"needs {module}")
    assert importlib.import_module("tensorflow") and importlib.import_module(module)


def test_video_has_the_colours_of_its_own_matrix(tmp_path):
    av, colour = pytest.importorskip("av"), np.array([40, 200, 60])
    luma = colour @ [0.2126, 0.7152, 0.0722]  # BT.709, in the studio range.
    blue, red = (colour[2] - luma) / 1.8556, (colour[0] - luma) / 1.5748
    levels = np.rint([16 + luma * 219 / 255, 128 + blue * 224 / 255, 128 + red * 224 / 255])
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"crf": "1", "colorspace": "bt709"})
        stream.height = stream.width = 32
        frame = av.VideoFrame(32, 32, "yuv420p")
        for plane, level in zip(frame.planes, levels, strict=True):
            plane.update(bytes([int(level)]) * plane.buffer_size)
        file.mux([*stream.encode(frame), *stream.encode()])
    (found,) = read_video(tmp_path / "a.mp4")
    np.testing.assert_allclose(found[16, 16], colour, atol=3)


def test_a_store_that_this_zarr_wrote_imports(tmp_path):
    store = pytest.importorskip("zarr").open_group(str(tmp_path / "a.zarr"), mode="w")
    store["data/action"], store["meta/episode_ends"] = np.arange(1.0, 4), np.array([1, 3])
    assert import_episodes("zarr", tmp_path / "a.zarr", tmp_path / "out") == 2
    actions = [episode.steps["action"].tolist() for episode in load_episodes(tmp_path / "out")]
    assert actions == [[1], [2, 3]]
