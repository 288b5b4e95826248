import gin
import pytest
import tensorflow as tf

from tensor2robot.bin import t2r
from tensor2robot.data import EpisodeWriter
from tensor2robot.meta_learning.tasks import FewShotInputGenerator, load_task_split
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.docs import code_blocks
from tests.meta_learning.tasks import scenes


@pytest.mark.slow
def test_recorded_episodes_train_from_gin_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with EpisodeWriter("demos") as writer:
        for name in ("open the drawer", "push", "pull", "lift"):
            for length in (3, 5, 8):
                writer.start_episode(task=name)
                for step in range(length):
                    writer.add_step({"joints": [0.5, length, step], "action": [len(name), 0.5]})
                writer.end_episode()
    (tmp_path / "demos.gin").write_text(code_blocks("tasks.md", "gin")[0])
    steps = "train_eval_model.max_train_steps = 4"
    assert t2r.run(["train", "--gin_configs", "demos.gin", "--gin_bindings", steps]) == 0
    assert [len(names) for names in load_task_split("runs/demos").values()] == [2, 1, 1]

    capsys.readouterr()
    exec(code_blocks("tasks.md", "python")[0], {})
    assert capsys.readouterr().out.splitlines() == [f"open the drawer ({n}, 3)" for n in (3, 5, 8)]


def test_the_few_shot_settings_exist():
    gin.parse_config(code_blocks("tasks.md", "gin")[1])
    image = {"image": Spec((1, 1, 1), tf.uint8)}
    classes = [({"image": [[[[0]]]] * 6}, None)] * 600
    generator = FewShotInputGenerator(file_patterns=None, arrays=classes)
    [batch] = scenes.batches(generator, 1, scenes.meta_model(image, {"label": Spec(5, tf.float32)}))
    assert batch["label"].shape == (32, 25, 5)


def test_arrays_and_functions_give_batches():
    names = {}
    exec(code_blocks("tasks.md", "python")[1], names)
    model = scenes.meta_model({"x": Spec(1, tf.float32)}, {"y": Spec(1, tf.float32)})
    for generator in (names["endless"], names["stored"]):
        [batch] = scenes.batches(generator, 1, model)
        assert batch["condition/features/x"].shape == batch["y"].shape == (25, 10, 1)
