import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import data, randomness
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.data.records import column, numbered

N = {"n": Spec((), tf.int64)}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return [numbered(folder / f"{i}.tfrecord", range(10 * i, 10 * i + 10)) for i in range(4)]


def batches(generator, mode="train", specs=N, **params):
    generator.set_feature_specifications(specs)
    return generator.create_dataset_input_fn(mode)(params)


def count_up(seed):
    return (({"n": n}, None) for n in np.random.default_rng(seed).permutation(14))


GENERATORS = {
    "records": lambda shards: data.DefaultRecordInputGenerator(shards, batch_size=8),
    "weighted": lambda shards: data.WeightedRecordInputGenerator(shards[:2], batch_size=8),
    "zipped": lambda shards: data.DefaultRecordInputGenerator(None, {"": shards}, "", 40),
    "random": lambda _: data.DefaultRandomInputGenerator(batch_size=8),
    "python": lambda _: data.GeneratorInputGenerator(count_up, batch_size=8),
}


@pytest.mark.both_engines
@pytest.mark.parametrize("kind", GENERATORS)
def test_training_depends_on_the_seed_alone_and_resumes_exactly(shards, kind):
    def jitter(features, labels):
        noise = tf.random.stateless_uniform(features.n.shape, randomness.next_seed())
        return {"n": tf.cast(features.n, tf.float32) + noise}, labels

    generator = GENERATORS[kind](shards)
    generator.set_preprocess_fn(jitter)
    dataset = batches(generator, seed=0)
    assert dataset.element_spec[0]["n"].shape == [generator.batch_size]
    whole = column(dataset.take(12))
    assert column(dataset.take(12)) == whole
    tf.random.set_seed(0)
    try:
        resumed = column(batches(generator, seed=0, start_step=7).take(5))
    finally:
        tf.random.set_seed(None)
    assert resumed == whole[7 * generator.batch_size :]
    assert (np.floor(column(batches(generator, seed=1).take(12))) != np.floor(whole)).mean() > 0.5


def test_each_epoch_holds_every_record_once_in_a_new_order(shards):
    numbers = column(batches(data.DefaultRecordInputGenerator(shards), batch_size=20).take(4))
    assert sorted(numbers[:40]) == sorted(numbers[40:]) == list(range(40))
    assert list(range(40)) != numbers[:40] != numbers[40:]


def test_evaluation_is_one_ordered_pass(shards):
    generator = data.DefaultRecordInputGenerator(shards, batch_size=16)
    assert column(batches(generator, "eval")) == column(generator.fit_batches()) == list(range(40))
    assert column(batches(generator, "eval", drop_remainder=True)) == list(range(32))


def test_a_mixture_follows_its_weights(shards):
    generator = data.WeightedRecordInputGenerator(shards[:3], [3, 0, 1], batch_size=1000)
    shares = np.bincount(np.array(column(batches(generator).take(2))) // 10) / 2000
    np.testing.assert_allclose(shares, [0.75, 0, 0.25], atol=0.03)
    assert column(batches(generator, "eval")) == [*range(10), *range(20, 30)]


def test_a_fraction_takes_the_first_files(shards):
    generator = data.FractionalRecordInputGenerator(0.7, file_patterns=shards)
    assert column(batches(generator, "eval")) == list(range(20))


def test_zipped_data_sets_stay_in_step_when_shuffled(shards):
    specs = {key: Spec((), tf.int64, "n", dataset_key=key) for key in "ab"}
    sets = {"a": shards[:2], "b": shards[2:]}
    generator = data.DefaultRecordInputGenerator(dataset_map=sets, shuffle_buffer_size=20)
    features, _ = next(iter(batches(generator, specs=specs)))
    assert set((features.b - features.a).numpy()) == {20}
    assert features.a.numpy().tolist()[:20] != list(range(20))


def test_evaluation_sets_are_chosen_by_name(shards, monkeypatch):
    sets = {"seen": shards[0], "unseen": shards[1]}
    generators = data.MultiEvalRecordInputGenerator(sets).by_name()
    firsts = {name: column(batches(g, "eval"))[0] for name, g in generators.items()}
    assert firsts == {"seen": 0, "unseen": 10}
    monkeypatch.setenv("TF_CONFIG", '{"multi_eval_name": "unseen"}')
    assert column(batches(data.MultiEvalRecordInputGenerator(sets), "eval"))[0] == 10


def test_made_up_batches_have_time_axes_and_lengths():
    specs = {"q": Spec(2, tf.float32, is_sequence=True), "on": Spec((), tf.bool)}
    generator = data.DefaultConstantInputGenerator(1, 5, num_eval_batches=2, batch_size=3)
    (features, labels), _ = batches(generator, "eval", specs)
    np.testing.assert_array_equal(features["q"], np.ones((3, 5, 2)))
    assert features.q_length.numpy().tolist() == [5] * 3 and all(features.on) and labels is None


def test_a_python_generator_is_padded_and_checked():
    def samples():
        yield {"q": [[1, 2]], "v": [1, 2, 3]}, None
        yield {"q": [[3, 4], [5, 6]], "v": [1]}, None
        yield {"q": [[1, 2, 3]], "v": [1]}, None

    specs = {
        "q": Spec(2, tf.float32, is_sequence=True),
        "v": Spec(2, tf.int32, varlen_default_value=-1),
        "absent": Spec(2, tf.int32, is_optional=True),
    }
    generator = data.GeneratorInputGenerator(samples, batch_size=2)
    features, _ = next(iter(batches(generator, "eval", specs)))
    assert {key: value.numpy().tolist() for key, value in features.items()} == {
        "q": [[[1, 2], [0, 0]], [[3, 4], [5, 6]]],
        "q_length": [1, 2],
        "v": [[1, 2], [1, -1]],
    }
    with pytest.raises(DataError, match=r"(?s)sample 2 .*q: expected float32\[\?,2\], found"):
        list(generator.fit_batches())


def test_a_preprocessor_may_branch_on_a_tensor():
    def double_if_positive(features, labels):
        n = features.n
        if n[0] > 0:
            n = 2 * n
        return {"n": n}, labels

    generator = data.DefaultConstantInputGenerator(2, batch_size=1)
    generator.set_preprocess_fn(double_if_positive)
    assert column(batches(generator).take(1)) == [4]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: data.DefaultRecordInputGenerator(s, {"a": s}), "found both"),
        (lambda s: data.DefaultRecordInputGenerator(), "needs file_patterns"),
        (lambda s: data.DefaultRecordInputGenerator(s, batch_size=0), "batch_size"),
        (lambda s: data.DefaultRecordInputGenerator(dataset_map={"a": s}), "dataset_key ''"),
        (lambda s: data.FractionalRecordInputGenerator(0.1, file_patterns=s), "leaves none"),
        (lambda s: data.WeightedRecordInputGenerator(s, [1, 2]), "one for each"),
        (lambda s: data.MultiEvalRecordInputGenerator({"a": s}), "to be chosen"),
        (lambda s: data.GeneratorInputGenerator(count_up(0)), "without calling"),
    ],
)
def test_unusable_settings_are_refused(shards, make, words):
    with pytest.raises(ConfigError, match=words):
        batches(make(shards))


def test_specs_must_be_set_first():
    with pytest.raises(ConfigError, match="set_specification_from_model"):
        data.DefaultRandomInputGenerator().create_dataset_input_fn("train")
