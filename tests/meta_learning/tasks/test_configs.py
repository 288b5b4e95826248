import gin
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.bin import t2r
from tensor2robot.data import EpisodeWriter
from tensor2robot.meta_learning.tasks import (
    FewShotInputGenerator,
    FunctionTaskInputGenerator,
    TaskDataset,
    TaskInputGenerator,
    load_task_split,
)
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.meta_learning.tasks import scenes

DEMOS = """
GeneralRegressionModel.feature_spec = {'joints': {'shape': [3]}}
GeneralRegressionModel.label_spec = {'action': {'shape': [2]}}
GeneralRegressionModel.preprocessor_cls = @NormalizingPreprocessor
MAMLModel.base_model = @GeneralRegressionModel()

TaskInputGenerator.file_patterns = 'demos'
TaskInputGenerator.num_condition_samples_per_task = 2
TaskInputGenerator.num_inference_samples_per_task = 1
TaskInputGenerator.max_steps_per_episode = 32
TaskInputGenerator.batch_size = 4
TaskInputGenerator.split = @TaskSplit()
TaskSplit.validation = 1
TaskSplit.test = ['open the drawer']

train_eval_model.t2r_model = @MAMLModel()
train_eval_model.input_generator_train = @TaskInputGenerator()
train_eval_model.input_generator_eval = @TaskInputGenerator()
train_eval_model.model_dir = 'runs/demos'
"""
FEW_SHOT = """
FewShotInputGenerator.file_patterns = 'omniglot'
FewShotInputGenerator.class_key = 'class'
FewShotInputGenerator.num_ways = 5
FewShotInputGenerator.num_shots = 1
FewShotInputGenerator.num_queries = 5
FewShotInputGenerator.rotations = True
FewShotInputGenerator.split = @TaskSplit()
TaskSplit.validation = 172
TaskSplit.test = 423
"""


@pytest.mark.slow
def test_recorded_episodes_train_from_gin_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with EpisodeWriter("demos") as writer:
        for name in ("open the drawer", "push", "pull", "lift"):
            for length in (3, 5, 8):
                writer.start_episode(task=name)
                for step in range(length):
                    writer.add_step({"joints": [0.5, length, step], "action": [ord(name[-1]), 0.5]})
                writer.end_episode()
    (tmp_path / "demos.gin").write_text(DEMOS)
    steps = "train_eval_model.max_train_steps = 4"
    assert t2r.run(["train", "--gin_configs", "demos.gin", "--gin_bindings", steps]) == 0
    assert [len(names) for names in load_task_split("runs/demos").values()] == [2, 1, 1]

    (name,) = load_task_split("runs/demos")["test"]
    episodes = TaskDataset("demos").read(name, {"joints": Spec(3, tf.float32)})
    assert name == "open the drawer"
    assert [features.joints.shape for features, _ in episodes] == [(n, 3) for n in (3, 5, 8)]


def test_the_few_shot_settings_exist():
    gin.parse_config(FEW_SHOT)
    image = {"image": Spec((1, 1, 1), tf.uint8)}
    classes = [({"image": [[[[0]]]] * 6}, None)] * 600
    generator = FewShotInputGenerator(file_patterns=None, arrays=classes)
    [batch] = scenes.batches(generator, 1, scenes.meta_model(image, {"label": Spec(5, tf.float32)}))
    assert batch["label"].shape == (32, 25, 5)


def test_arrays_and_functions_give_batches():
    def sinusoid(rng, num_samples):
        x = rng.uniform(-5, 5, (num_samples, 1))
        return {"x": x}, {"y": rng.uniform(0.1, 5) * np.sin(x + rng.uniform(0, np.pi))}

    sizes = {
        "num_condition_samples_per_task": 10,
        "num_inference_samples_per_task": 10,
        "batch_size": 25,
    }
    endless = FunctionTaskInputGenerator(sinusoid, **sizes)

    rng = np.random.default_rng(0)
    stored = TaskInputGenerator(
        arrays={f"wave {i}": sinusoid(rng, 50) for i in range(100)}, **sizes
    )
    model = scenes.meta_model({"x": Spec(1, tf.float32)}, {"y": Spec(1, tf.float32)})
    for generator in (endless, stored):
        [batch] = scenes.batches(generator, 1, model)
        assert batch["condition/features/x"].shape == batch["y"].shape == (25, 10, 1)
