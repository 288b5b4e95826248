import types

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.errors import DataError, SpecError
from tensor2robot.export.manifest import Manifest
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.predictors.demonstrations import read_one_task
from tensor2robot.predictors.samples import prepare_samples
from tensor2robot.preprocessors import NormalizingPreprocessor

WINDOW = t2r.EpisodeWindow(history=2, chunk=3)
RNG = np.random.default_rng(0)
EPISODES = [
    {"joints": RNG.normal(20, 5, (steps, 3)), "action": RNG.normal(-7, 2, (steps, 2))}
    for steps in (4, 7, 1)
]


def record(folder, tasks):
    with t2r.EpisodeWriter(folder) as writer:
        for name, episodes in tasks.items():
            for episode in episodes:
                writer.start_episode(task=name)
                for joints, action in zip(episode["joints"], episode["action"], strict=True):
                    writer.add_step({"joints": joints, "action": action})
                writer.end_episode()


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    record(folder / "lift", {"lift": EPISODES})
    record(folder / "both", {"push": EPISODES[:1], "lift": EPISODES})
    base = t2r.GeneralRegressionModel(
        {"state": {"shape": [2, 3], "name": "joints"}},
        {"action": {"shape": [3, 2]}, "chunk_mask": {"shape": [3]}},
        hidden_sizes=[4],
        episode_window=WINDOW,
        preprocessor_cls=NormalizingPreprocessor,
    )
    specs = base.get_feature_specification("train"), base.get_label_specification("train")
    (batch,) = t2r.read_dataset(folder / "lift", *specs, episode_window=WINDOW)
    base.preprocessor.fit([batch])
    model = MAMLModel(base, inner_loop=MAMLInnerLoopGradientDescent(0.05))
    features, labels = base.preprocessor.preprocess(*batch, "infer")
    outputs = base.preprocessor.postprocess(
        model.act_fn(model.adapt_fn(features, labels), features)
    )
    export = t2r.export_model(model, None, folder / "export")
    return types.SimpleNamespace(
        folder=folder,
        predictor=t2r.load_predictor(export),
        check=lambda policy: np.testing.assert_allclose(
            policy.predict(batch[0])["action"], outputs["action"], atol=1e-4
        ),
    )


def test_episodes_of_unequal_lengths_are_windowed_and_normalised_as_in_training(setup):
    setup.check(setup.predictor.adapt_to_episodes(EPISODES))
    setup.check(setup.predictor.adapt_to_episodes(setup.folder / "lift"))


def test_the_command_freezes_one_of_several_tasks(setup, tmp_path, capsys):
    out = tmp_path / "lift.tflite"
    command = ["adapt", setup.predictor.model_path, str(setup.folder / "both"), "--out", str(out)]
    assert run(command) == 1
    assert "found ['push', 'lift']" in capsys.readouterr().err
    assert run([*command, "--task", "lift"]) == 0
    assert "best_step: 1" in capsys.readouterr().out
    policy = t2r.load_predictor(out)
    setup.check(policy)
    assert policy.episode_window == WINDOW


def test_bad_demonstrations_are_named(setup):
    with pytest.raises(DataError, match="Did you mean 'lift'"):
        setup.predictor.adapt_to_episodes(setup.folder / "both", task="lifts")
    with pytest.raises(DataError, match="found none"):
        setup.predictor.adapt_to_episodes([])
    with pytest.raises(SpecError, match=r"(?s)episode 1 .* expected one number of steps"):
        setup.predictor.adapt_to_episodes([EPISODES[0], {**EPISODES[0], "action": [[0, 0]]}])


def test_plain_records_are_samples(maml, task, tmp_path):
    base, path = maml.model.base_model, tmp_path / "demos.tfrecord"
    specs = base.get_feature_specification("train"), base.get_label_specification("train")
    with t2r.RecordWriter(path, *specs) as writer:
        for state, action in zip(task.features["state"], task.labels["action"], strict=True):
            writer.write({"state": state}, {"action": action})
    expected = maml.predictor.adapt(task.features, task.labels).report
    assert maml.predictor.adapt_to_episodes(path).report == expected


def test_a_sequence_model_gets_one_padded_sample_for_each_episode(setup):
    def sequence(size):
        return {"shape": [size], "dtype": "float32", "is_sequence": True}

    manifest = Manifest(
        {},
        {},
        sample_feature_spec={"joints": sequence(3)},
        sample_label_spec={"action": sequence(2)},
    )
    for episodes in (EPISODES, setup.folder / "lift"):
        samples = prepare_samples(read_one_task(episodes, manifest, None), manifest)[0]
        assert samples["features/joints_length"].tolist() == [4, 7, 1]
        actions = samples["labels/action"]
        np.testing.assert_allclose(actions[0, :4], EPISODES[0]["action"], rtol=1e-6)
        assert not actions[0, 4:].any()
