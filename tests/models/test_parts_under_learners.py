"""The parts of a `GeneralRegressionModel`, under learners and on the robot."""

import functools

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot import layers, meta_learning, testing
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import KernelLearner, MAMLModel, RidgeInnerLoop, TaskModel
from tensor2robot.meta_learning.tasks import TaskInputGenerator
from tensor2robot.preprocessors import NormalizingPreprocessor
from tests.layers.published import tiny_resnet
from tests.models.test_general_model import CAMERA, CHUNKS, FEATURES, FLOW, batch, general
from tests.preprocessors.test_text import write_encoder

TEXT = {"instruction": {"shape": [], "dtype": "string"}}


def as_task(features, labels):
    task = {f"{side}/features/x": features.x for side in ("condition", "inference")}
    task["condition/labels/y"] = labels.y
    return {key: x[None] for key, x in task.items()}, {"y": labels.y[None]}


@pytest.fixture
def sentence_encoder(tmp_path):
    t2r.parse_gin_config([], [f"SentenceEncoder.model = {write_encoder(tmp_path / 'words')!r}"])


@pytest.mark.parametrize("decoder", [FLOW, functools.partial(layers.MAFDecoder, hidden_layers=[4])])
def test_the_outer_loss_is_that_of_the_adapted_decoder(decoder):
    base = general(action_decoder=decoder)
    features, labels = batch(base)
    model = MAMLModel(base, inner_loop=meta_learning.MAMLInnerLoopGradientDescent(0.02))
    outer = model.compute_metrics(*as_task(features, labels))["loss"]
    state = model.adapt_fn(features, labels)
    before = base.compute_metrics(features, labels)["loss"]
    assert np.isclose(outer.total / outer.count, state["report/condition_loss"], rtol=1e-5)
    assert state["report/condition_loss"] < before.total / before.count
    adapted = {key.removeprefix("weights/") for key in state if key.startswith("weights/")}
    assert adapted == set(base.named_trainable_variables)


def test_a_decoder_learns_beside_a_learner_that_answers_in_its_place():
    base = general(action_decoder=functools.partial(layers.DiscreteDecoder, num_bins=3))
    model = TaskModel(base, meta_learning.NearestNeighborLearner())
    found = model.compute_gradients(*as_task(*batch(base)))
    gradients = dict(zip(model.named_trainable_variables, found.gradients, strict=True))
    assert np.any(gradients["decoder/linear/kernel"])


def test_noise_does_not_move_the_prior_that_a_kernel_corrects():
    base = general(action_decoder=FLOW)
    model, (features, labels) = TaskModel(base, KernelLearner(ridge=0.002)), batch(base)
    features.x *= 10
    state = model.adapt_fn(features, labels)
    noisy = {"x": features.x, "sampling_noise": np.full([5, 2], 3, np.float32)}
    np.testing.assert_allclose(model.act_fn(state, noisy)["y"], labels.y, atol=0.05)


def test_a_kernel_skips_only_to_plain_numbers_that_are_always_there(sentence_encoder):
    optional = {"force": {"shape": [2], "is_optional": True}}
    optional["force_mask"] = {"shape": [], "dtype": "bool"}
    base = general(
        FEATURES | TEXT | optional,
        trunk=layers.TransformerTrunk(4, 1, 1),
        action_parts={"y": {"relative_to": "x", "relative_start": 0}},
    )
    model = TaskModel(base, KernelLearner())
    assert model.named_variables["kernel/skip"].shape[0] == 3
    assert np.isfinite(model.adapt_fn(*batch(base, "infer"))["coefficients"]).all()


def test_only_an_encoders_trainable_stages_get_inner_rates(tmp_path):
    encoder = layers.PretrainedEncoder(tiny_resnet(tmp_path), 2, trainable_stages=1)
    base = general({"eye": CAMERA}, image_encoder=encoder)
    model = MAMLModel(base, inner_loop=meta_learning.MetaSGDInnerLoop())
    assert len(model.named_trainable_variables) == 2 * len(base.named_trainable_variables)


def test_ridge_solves_for_every_label_and_refuses_a_decoder():
    base = general(label_spec=CHUNKS | {"grip": {"shape": [4]}}, hidden_sizes=())
    features, labels = batch(base)
    labels.y[:], labels.grip[:] = features.x[:, None, :2], -features.x[:, 2:]
    model = MAMLModel(base, inner_loop=RidgeInnerLoop(1e-8), keep_best_step=False)
    found = model.act_fn(model.adapt_fn(features, labels), features)
    for key in ("y", "grip"):
        np.testing.assert_allclose(found[key], labels[key], atol=1e-3)
    with pytest.raises(ConfigError, match="a decoder's parameters"):
        MAMLModel(general(action_decoder=FLOW), inner_loop=RidgeInnerLoop()).build()


@pytest.mark.slow
def test_a_model_that_reads_text_conforms(sentence_encoder):
    testing.check_model(lambda: TaskModel(general(FEATURES | TEXT), KernelLearner()))


def test_a_predictor_supplies_and_seeds_the_noise(tmp_path):
    model, x = general(action_decoder=FLOW), {"x": np.zeros([2, 3])}
    paths = [t2r.export_model(model, None, tmp_path / name) for name in ("export", "a.tflite")]
    first, lite = (t2r.load_predictor(path, seed=1) for path in paths)
    drawn = first.predict(x)["y"]
    np.testing.assert_allclose(lite.predict(x)["y"], drawn, atol=1e-5)
    assert not np.allclose(*drawn) and not np.allclose(lite.predict(x)["y"], drawn)


@pytest.mark.slow
def test_every_part_goes_from_records_to_a_saved_task(tmp_path, sentence_encoder):
    random = np.random.default_rng(0)

    def step(side):
        hand = random.uniform(400, 500, 2)
        seen = {"eye": random.integers(0, 255, (8, 8, 3), np.uint8), "hand": hand}
        goal = [*hand + (5 if side == "right" else -5), 3.1, float(side == "left")]
        return seen | {"instruction": f"push {side}"}, np.array(goal)

    for side in ("left", "right"):
        with t2r.EpisodeWriter(tmp_path / "demos" / side) as writer:
            for _ in range(2):
                writer.start_episode(side)
                for seen, goal in (step(side) for _ in range(4)):
                    writer.add_step(seen | {"goal": goal})
                writer.end_episode()
    parts = [{"size": 2, "relative_to": "hand"}, {"size": 1, "kind": "angle"}, {"kind": "binary"}]
    base = general(
        {"eye": CAMERA, "hand": {"shape": [2]}} | TEXT,
        {"goal": {"shape": [4]}},
        image_encoder=layers.PretrainedEncoder(tiny_resnet(tmp_path / "net"), 1, input_size=8),
        trunk=layers.TransformerTrunk(8, 1, 2),
        action_decoder=functools.partial(FLOW, num_steps=1),
        action_parts={"goal": parts},
        preprocessor_cls=NormalizingPreprocessor,
    )
    model = TaskModel(base, meta_learning.NearestNeighborLearner())
    tasks = TaskInputGenerator(file_patterns=tmp_path / "demos" / "*", batch_size=2)
    t2r.train_eval_model(model, tasks, None, 2, tmp_path / "run", progress_bar=False)
    path = t2r.export_model(model, tmp_path / "run", tmp_path / "policy.tflite")
    task = t2r.load_predictor(path).adapt_to_episodes(tmp_path / "demos" / "left")
    seen, goal = step("left")
    found = t2r.load_predictor(task.save(tmp_path / "task.tflite")).predict(seen)
    assert set(found) == {"goal", "inference_output", "novelty"}
    np.testing.assert_allclose(found["goal"], goal, atol=1e-3)
