"""Wrote `files.tar.xz` and the JSON files here. They stand for release 0.1.0, so never renew them.

It ran with commit c13451d as `tensor2robot`, and `tests/releases` on the path: first on TensorFlow
2.22, then on 2.15, which adds the Estimator's run. Both took the same empty folder to work in:

    python generate.py FOLDER

episodes/, records.tfrecord   Data, with JPEG and 16-bit PNG pictures.
runs/default, runs/estimator  `run.gin` at step 4, with its operative config.
runs/LEARNER                  The same with each learner, and with no normaliser or averages.
exports/NAME                  Each run's SavedModel, and NAME.tflite where adapting converts.
tasks/NAME.tflite             Each export after adapting. `tasks/default` is a SavedModel.
camera, camera.tflite         A plain model with a picture, batch norm and an episode window.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import answers
import gin
import numpy as np
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import ExportError

HERE = Path(__file__).resolve().parent
LEARNERS = {
    "maml": ["MAMLInnerLoopGradientDescent.learn_inner_lr = False"],
    "first_order": ["MAMLInnerLoopGradientDescent.use_second_order = False"],
    "anil": ["MAMLModel.inner_loop = @ANILInnerLoop()"],
    "meta_sgd": ["MAMLModel.inner_loop = @MetaSGDInnerLoop()"],
    "maml_plus_plus": [
        "MAMLModel.inner_loop = @MAMLPlusPlusInnerLoop()",
        "MAMLModel.num_inner_loop_steps = 2",
        "GeneralRegressionModel.normalization = 'batch'",
    ],
    "reptile": [
        "MAMLModel.inner_loop = @ReptileInnerLoop()",
        "MAMLInnerLoopGradientDescent.learn_inner_lr = False",
    ],
    "learned_loss": [
        "MAMLModel.inner_loop = @LearnedLossInnerLoop()",
        "LearnedLossInnerLoop.hidden_sizes = [3]",
    ],
    "ridge": ["MAMLModel.inner_loop = @RidgeInnerLoop()"],
}
PLAIN = ["GeneralRegressionModel.preprocessor_cls = None", "MAMLModel.use_avg_model_params = False"]


def write_data() -> dict:
    random = np.random.default_rng(0)
    with t2r.EpisodeWriter("episodes") as writer:
        for offset, task in enumerate(["left", "right", "Tür öffnen"]):
            for length in (3, 4):
                writer.start_episode(task)
                for joints in random.uniform(-1, 3, (length, 3)):
                    camera = np.full((16, 16, 3), random.integers(256), np.uint8)
                    depth = np.full((16, 16, 1), random.integers(2**16), np.uint16)
                    action = joints[:2] - joints[2] + offset
                    writer.add_step(
                        {"joints": joints, "camera": camera, "depth": depth, "action": action}
                    )
                writer.end_episode()
    specs = {"state": {"shape": [3], "name": "joints"}, "count": {"shape": [], "dtype": "int64"}}
    with t2r.RecordWriter("records.tfrecord", t2r.specs.convert_to_tensorspecstruct(specs)) as out:
        for count, state in enumerate(answers.STATES):
            out.write({"state": state, "count": count})
    return {
        "episodes": answers.of_episodes("episodes"),
        "records.tfrecord": answers.of_records("records.tfrecord"),
    }


def write_run(name: str, bindings: list[str]) -> dict:
    run, export = f"runs/{name}", f"exports/{name}"
    gin.clear_config()
    t2r.parse_gin_config(HERE / "run.gin", [f"train_eval_model.model_dir = {run!r}", *bindings])
    t2r.train_eval_model()
    found = {run: answers.of_checkpoint(run)}
    t2r.export_model(answers.model_of(f"{run}/operative_config-0.gin"), run, export)
    found[export] = answers.of_export(export)
    if name != "estimator":  # That environment has no LiteRT.
        predictor = t2r.load_predictor(export)
        task = predictor.adapt({"state": answers.STATES}, {"action": answers.ACTIONS})
        for path in [f"tasks/{name}.tflite", *(["tasks/default"] if name == "default" else [])]:
            task.save(path)
            found[path] = answers.of_policy(t2r.load_predictor(path))
        try:
            found[f"{export}.tflite"] = answers.of_export(predictor.save(f"{export}.tflite"))
        except ExportError as error:
            print(f"{name} does not adapt in LiteRT: {error}")
    if name not in LEARNERS:
        shutil.copytree(run, "kept")
        found[f"resumed/{name}"] = answers.after_resuming(run)
        shutil.rmtree(run)
        os.rename("kept", run)
    return found


def write_camera_policy() -> dict:
    gin.clear_config()
    model = t2r.GeneralRegressionModel(
        {
            "camera": {"shape": [2, 16, 16, 3], "dtype": "uint8", "data_format": "jpeg"},
            "joints": {"shape": [2, 3]},
        },
        {"action": {"shape": [2, 2]}},
        hidden_sizes=[4],
        conv_filters=[2],
        normalization="batch",
        episode_window=t2r.EpisodeWindow(history=2, chunk=2),
        preprocessor_cls=t2r.NormalizingPreprocessor,
    )
    data = t2r.DefaultRecordInputGenerator("episodes", batch_size=4)
    t2r.train_eval_model(model, data, max_train_steps=4, model_dir="camera_run", seed=0)
    for path in ("camera", "camera.tflite"):
        t2r.export_model(model, "camera_run", path)
    shutil.rmtree("camera_run")
    return {path: answers.of_camera_policy(path) for path in ("camera", "camera.tflite")}


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out what names the machine: owners, event files and locks."""
    if "tfevents" in member.name or "lock" in member.name:
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write_lines(name: str, entries: dict) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    if not tf.__version__.startswith("2.15."):
        found = write_data() | write_camera_policy() | write_run("default", [])
        for name, bindings in LEARNERS.items():
            found |= write_run(name, PLAIN + bindings)
    else:
        found = json.loads((HERE / "answers.json").read_text())
        found |= write_run("estimator", ["train_eval_model.engine = 'estimator'"])
        with tarfile.open(HERE / "files.tar.xz", "w:xz") as archive:
            for name in sorted(os.listdir()):
                archive.add(name, filter=anonymous)
    write_lines("answers.json", found)
