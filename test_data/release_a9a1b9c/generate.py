"""Wrote `files.tar.xz` and `answers.json`. They stand for commit a9a1b9c, so never renew them.

It ran with that commit as `tensor2robot`, and `tests/releases` on the path, in an empty folder:

    python generate.py FOLDER

episodes/, imported/   A recording, and an import with a rate, column names and resized pictures.
runs/kernel            A kernel learner with `action_parts`, at step 4, with its operative config.
exports/               That run as a SavedModel and as LiteRT.
tasks/                 Adapted on two episodes: `kept` and `kept.tflite` hold them, and
                       `frozen.tflite` and `frozen.onnx` do not.
"""

import json
import os
import sys
import tarfile
from pathlib import Path

import answers
import numpy as np

import tensor2robot as t2r
from tensor2robot.data.importers import Episode, import_episodes

HERE = Path(__file__).resolve().parent
CONFIG = """
GeneralRegressionModel.feature_spec = {'state': {'shape': [3], 'name': 'joints'}}
GeneralRegressionModel.label_spec = {'action': {'shape': [2]}}
GeneralRegressionModel.hidden_sizes = [4]
GeneralRegressionModel.preprocessor_cls = @NormalizingPreprocessor
GeneralRegressionModel.action_parts = {
    'action': [{'size': 1, 'kind': 'angle'}, {'size': 1}],
}
TaskModel.base_model = @GeneralRegressionModel()
TaskModel.learner = @KernelLearner()
KernelLearner.embedding_size = 4
TaskInputGenerator.file_patterns = 'episodes'
TaskInputGenerator.batch_size = 2
train_eval_model.t2r_model = @TaskModel()
train_eval_model.input_generator_train = @TaskInputGenerator()
train_eval_model.max_train_steps = 4
train_eval_model.model_dir = 'runs/kernel'
train_eval_model.seed = 0
"""


def write_data() -> dict:
    random = np.random.default_rng(0)
    with t2r.EpisodeWriter("episodes") as writer:
        for offset, task in enumerate(["left", "right", "Tür öffnen"]):
            for length in (5, 6):
                joints = random.uniform(-1, 3, (length, 3))
                writer.start_episode(task)
                writer.add_steps({"joints": joints, "action": joints[:, :2] / 2 + offset})
                writer.end_episode()
    steps = {
        "joints": random.normal(size=(4, 3)).astype("float32"),
        "camera": random.integers(256, size=(4, 32, 48, 3), dtype="uint8"),
    }
    episode = Episode(steps, task="look", fps=30, columns={"joints": ["pan", "lift", "elbow"]})
    import_episodes(lambda _: [episode], "source", "imported", size=16)
    return {path: answers.of_episodes(path) for path in ("episodes", "imported")}


def write_models() -> dict:
    Path("run.gin").write_text(CONFIG)
    t2r.parse_gin_config("run.gin")
    t2r.train_eval_model()
    found = {}
    for path in ("exports/kernel", "exports/kernel.tflite"):
        t2r.export_model(answers.model_of("run.gin"), "runs/kernel", path)
        found[path] = answers.of_export(path)
    task = t2r.load_predictor("exports/kernel").adapt_to_episodes("episodes", task="Tür öffnen")
    for path in ("tasks/kept", "tasks/kept.tflite", "tasks/frozen.tflite", "tasks/frozen.onnx"):
        task.save(path, keep_demonstrations="kept" in path)
        found[path] = answers.of_task(path)
    return found


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out what names the machine: owners, event files and locks."""
    if "tfevents" in member.name or "lock" in member.name:
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    entries = write_data() | write_models()
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (HERE / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tarfile.open(HERE / "files.tar.xz", "w:xz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)
