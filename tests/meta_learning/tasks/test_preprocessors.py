import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import preprocessors as pp
from tensor2robot.data import create_parse_tf_example_fn, encode_example
from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.meta_learning import tasks
from tensor2robot.randomness import seed_scope
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tensor2robot.specs import TensorSpecStruct, make_random_numpy

FEATURES = {"x": Spec(2, tf.float32, "joints")}
LABELS = {"y": Spec(1, tf.float32)}
AWKWARD = {
    "path": Spec(2, tf.float32, is_sequence=True),
    "ids": Spec(4, tf.int64, varlen_default_value=-1),
    "force": Spec(1, tf.float32, is_optional=True),
}


def base(features=FEATURES, labels=LABELS, cls=pp.NoOpPreprocessor, **kwargs):
    return cls(lambda _: features, lambda _: labels, **kwargs)


def batch_for(preprocessor, samples=3):
    specs = (
        preprocessor.get_in_feature_specification("train"),
        preprocessor.get_in_label_specification("train"),
    )
    return make_random_numpy(specs, batch_size=2, sequence_length=samples, seed=0)


def test_specs_gain_a_sample_axis_and_prefixed_names():
    specs = tasks.create_maml_feature_spec(FEATURES, LABELS) | tasks.create_maml_label_spec(LABELS)
    assert {key: (spec.name, spec.shape.as_list()) for key, spec in specs.items()} == {
        "condition/features/x": ("condition_features/joints", [None, 2]),
        "condition/labels/y": ("condition_labels/y", [None, 1]),
        "inference/features/x": ("inference_features/joints", [None, 2]),
        "y": ("meta_labels/y", [None, 1]),
    }


def test_sequences_optionals_and_a_base_without_labels():
    preprocessor = tasks.MAMLPreprocessorV2(base(AWKWARD, None))
    assert not preprocessor.get_in_label_specification("train")
    given = {"path": np.ones((2, 3, 5, 2), np.float32), "ids": np.ones((2, 3, 4), np.int64)}
    batch = TensorSpecStruct({"condition/features": given, "inference/features": given})
    batch["condition/features/path_length"] = lengths = np.int64([[1, 2, 3], [5, 4, 3]])
    features, labels = preprocessor.preprocess(batch, None, "train")
    assert labels is None
    assert sorted(features.inference.features) == ["ids", "path", "path_length"]
    np.testing.assert_array_equal(features.condition.features.path_length, lengths)
    np.testing.assert_array_equal(features.inference.features.path_length, np.full((2, 3), 5))


@pytest.mark.both_engines
def test_sample_axes_may_be_unknown_or_empty_and_masks_pass():
    preprocessor = tasks.MAMLPreprocessorV2(base())
    features, labels = batch_for(preprocessor)
    features[tasks.INFERENCE_MASK] = np.array([[True, True, False], [True, False, False]])
    signature = tf.nest.map_structure(
        lambda x: tf.TensorSpec((None, None, *x.shape[2:]), x.dtype), (features, labels)
    )
    run = tf.function(lambda *b: preprocessor.preprocess(*b, "train"), signature, autograph=False)
    for key in ("condition/features/x", "condition/labels/y"):
        features[key] = features[key][:, :0]
    found, found_labels = run(features, labels)
    assert sorted(found) == sorted(features)
    for key, value in (features | labels).items():
        np.testing.assert_array_equal((found | found_labels)[key], value)


def test_the_two_sides_get_different_random_draws():
    image = {"image": Spec((2, 2, 1), tf.float32, data_format="png")}
    cropping = base(image, cls=pp.ImagePreprocessor, input_size=(9, 9), crop_size=(2, 2))
    preprocessor = tasks.MAMLPreprocessorV2(cropping)
    features, labels = batch_for(preprocessor)
    features.inference.features.image = features.condition.features.image
    with seed_scope(0):
        found, _ = preprocessor.preprocess(features, labels, "train")
    assert not np.array_equal(found.condition.features.image, found.inference.features.image)


def test_mixup_across_tasks_is_refused():
    with pytest.raises(ConfigError, match="blend different tasks"):
        tasks.MAMLPreprocessorV2(base(cls=pp.ImagePreprocessor, mixup_alpha=0.2))


def test_fit_skips_padding_and_postprocess_reaches_every_pass():
    preprocessor = tasks.MAMLPreprocessorV2(base(cls=pp.NormalizingPreprocessor))
    features, labels = batch_for(preprocessor)
    features[tasks.INFERENCE_MASK] = mask = np.array([[True, True, False], [True, False, False]])
    labels.y[~mask] = np.nan
    preprocessor.fit([(features, labels)])
    mean = np.mean([*features.condition.labels.y.ravel(), *labels.y[mask].ravel()])
    assert preprocessor.get_state()["labels"]["y"]["offset"] == [pytest.approx(mean)]

    mapped = [
        "full_inference_output/y",
        "full_inference_output_unconditioned/y",
        "full_condition_outputs/output_1/inference_output",
        "condition_output",
    ]
    kept = ["full_inference_output/hidden", "inner_loss"]
    outputs = {key: tf.zeros([2, 4, 1]) for key in (*mapped, *kept)}
    outputs["inference_output"] = outputs["full_inference_output/hidden"]
    for key, value in preprocessor.postprocess(outputs).items():
        np.testing.assert_allclose(value, np.full((2, 4, 1), mean * (key in mapped)), rtol=1e-6)


def test_the_map_function_splits_a_batch_condition_first():
    make_task = tasks.MAMLPreprocessorV2(base()).create_meta_map_fn(2, 1)
    features, labels = make_task({"x": tf.range(3)}, {"y": tf.range(3) + 10})
    assert {key: value.numpy().tolist() for key, value in (features | labels).items()} == {
        "condition/features/x": [0, 1],
        "condition/labels/y": [10, 11],
        "inference/features/x": [2],
        "y": [12],
    }
    with pytest.raises(SpecError, match=r"exactly 2 \+ 1 samples, found shape \(4,\)"):
        make_task({"x": tf.range(4)})


@pytest.mark.parametrize("is_sequence", [False, True])
def test_meta_examples_are_read_back_stacked(is_sequence):
    features = {"x": Spec(2, tf.float32, "joints", is_sequence=is_sequence)}
    values = [np.full((n, 2) if is_sequence else 2, n, np.float32) for n in (1, 3, 2)]
    examples = [encode_example(features | LABELS, {"x": x, "y": x.ravel()[:1]}) for x in values]
    record = tasks.make_meta_example(examples[:2], examples[2:]).SerializeToString()
    assert b"condition_ep1/joints" in record and b"inference_ep0/y" in record

    preprocessor = tasks.FixedLenMetaExamplePreprocessor(base(features), 2, 1)
    parse = create_parse_tf_example_fn(
        preprocessor.get_in_feature_specification("train"),
        preprocessor.get_in_label_specification("train"),
    )
    found, labels = preprocessor.preprocess(*parse(tf.constant([record])), "train")
    np.testing.assert_array_equal(found.condition.labels.y, [[[1], [3]]])
    np.testing.assert_array_equal(labels.y, [[[2]]])
    condition = found.condition.features
    np.testing.assert_array_equal(
        condition.x[0, ..., 0], [[1, 0, 0], [3, 3, 3]] if is_sequence else [1, 3]
    )
    if is_sequence:
        np.testing.assert_array_equal(condition.x_length, [[1, 3]])


def test_a_meta_example_holds_one_kind_of_record():
    with pytest.raises(DataError, match=r"found \['Example', 'SequenceExample'\]"):
        tasks.make_meta_example([tf.train.Example()], [tf.train.SequenceExample()])


def test_batch_axes_merge_and_split_again():
    batch = {"x": tf.reshape(tf.range(24), [2, 3, 4]), "id": tf.range(2), "name": "reach"}
    flat = tasks.flatten_batch_examples(batch)
    assert (flat["x"].shape, flat["id"].shape, flat["name"]) == ((6, 4), (2,), "reach")
    sums = tasks.multi_batch_apply(tf.reduce_sum, 2, batch["x"], axis=1)
    np.testing.assert_array_equal(sums, tf.reduce_sum(batch["x"], 2))
