import json

import numpy as np
import pytest
from PIL import Image

from tensor2robot.bin.t2r import run
from tensor2robot.research.franka import experiment
from tests.layers.published import tiny_resnet


def write_recordings(folder, length=8):
    """In each task, the hand moves a centimetre a step along its own axis."""
    av = pytest.importorskip("av")
    for axis, task in enumerate(("left out", "other")):
        for name in "0123":
            states = np.arange(length)[:, None] * np.eye(7)[axis] / 100
            (annotations := folder / task / "annotation/val").mkdir(parents=True, exist_ok=True)
            (annotations / f"{name}.json").write_text(json.dumps({"states": states.tolist()}))
            (videos := folder / task / "videos/val" / name).mkdir(parents=True)
            for camera in range(3):
                with av.open(str(videos / f"{camera}.mp4"), "w") as container:
                    stream = container.add_stream("mpeg4", rate=5, height=16, width=16)
                    for step in range(length + camera % 2):
                        pixels = np.full((16, 16, 3), 20 * step, np.uint8)
                        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                    container.mux(stream.encode())
    return str(folder)


@pytest.mark.slow
def test_it_reports_every_control_and_draws_the_paths(tmp_path):
    bindings = [
        f"run_franka.folder = {write_recordings(tmp_path / 'data')!r}",
        f"PretrainedEncoder.model = {tiny_resnet(tmp_path / 'net')!r}",
        "run_franka.left_out = ['left out']",
        "STEPS = 2",
        "franka_fine_tuned.steps = [1]",
        "FunctionTaskInputGenerator.num_fit_batches = 1",
        "GeneratorInputGenerator.batch_size = 2",
    ]
    assert run(["run", "franka", "--out", str(tmp_path / "out"), "--gin_bindings", *bindings]) == 0
    metrics = json.loads((tmp_path / "out/report.json").read_bytes())["metrics"]
    found = {name.removeprefix("error_"): metric["mean"] for name, metric in metrics.items()}
    assert found["still"] == pytest.approx(4) and found["nearest_neighbor"] < 1e-4
    assert found["constant_velocity"] == pytest.approx(1, abs=1e-4)  # Each episode starts at rest.
    assert found["error"] < found["wrong_demos"] and found["fine_tuned"] > 0
    assert np.asarray(Image.open(tmp_path / "out/franka.png")).std() > 0


@pytest.mark.slow
def test_a_task_from_the_real_videos_notices_a_black_camera(samples, tmp_path):
    pytest.importorskip("av")
    for kind in ("annotation", "videos"):
        for task in ("laptop", "tissue"):
            (folder := tmp_path / "data" / task / kind / "val").mkdir(parents=True)
            for path in sorted((samples / "franka_cameras" / task / kind / "val").iterdir())[:4]:
                (folder / path.name).symlink_to(path)
    settings = {
        "folder": str(tmp_path / "data"),
        "grasp_task": "tissue",
        "watched_tasks": ["laptop"],
        "num_demos": 3,
    }
    bindings = [f"run_franka_teach.{name} = {value!r}" for name, value in settings.items()]
    assert (
        run(["run", "franka_teach", "--out", str(tmp_path / "out"), "--gin_bindings", *bindings])
        == 0
    )
    metrics = json.loads((tmp_path / "out/report.json").read_bytes())["metrics"]
    assert metrics["unsure/black"]["mean"] == metrics["other_task_auroc"]["mean"] == 1
    assert metrics["grasp_error"]["n"] == 4 and 0 < metrics["grasp_error"]["mean"] < 30


def test_constant_velocity_is_off_by_the_known_distance_on_the_real_recordings(samples):
    tasks = experiment.read_tasks(samples / "franka_cameras").values()
    every = experiment.join_samples(e.state | {"move": e.move} for task in tasks for e in task)
    errors = experiment.measure_errors(experiment.constant_velocity([], every), every)
    assert errors.mean() == pytest.approx(2.738, abs=1e-3)


def test_without_recordings_it_says_what_it_needs(tmp_path, capsys):
    folder = f"run_franka.folder = {str(tmp_path)!r}"
    assert run(["run", "franka", "--out", str(tmp_path / "out"), "--gin_bindings", folder]) == 1
    assert "Set run_franka.folder" in capsys.readouterr().err
