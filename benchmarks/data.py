"""Reading JPEG records: against plain `tf.data`, against decoding alone, and at scale."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks import passes
from benchmarks.memory import peak_mb
from tensor2robot import data
from tensor2robot.data.pictures import encode_image
from tensor2robot.specs import ExtendedTensorSpec

_BATCH, _SHARDS, _ROUNDS = 64, 4, 9
_PLAIN_SHUFFLE = 1000


def _specs(height: int, width: int) -> dict[str, ExtendedTensorSpec]:
    return {
        "image": ExtendedTensorSpec((height, width, 3), tf.uint8, data_format="jpeg"),
        "joints": ExtendedTensorSpec(7, tf.float32),
        "action": ExtendedTensorSpec(7, tf.float32),
    }


def _pictures(height: int, width: int, count: int) -> list[np.ndarray]:
    """Smooth shapes with a little sensor noise, which compress about as camera frames do."""
    random, pictures = np.random.default_rng(0), []
    for _ in range(count):
        coarse = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
        pictures.append(
            np.clip(smooth + random.normal(0, 2, smooth.shape), 0, 255).astype(np.uint8)
        )
    return pictures


def _write(folder: Path, height: int, width: int, count: int) -> list[bytes]:
    jpegs = [encode_image(picture, "jpeg", 90) for picture in _pictures(height, width, 16)]
    samples = ({"image": jpeg, "joints": np.zeros(7), "action": np.ones(7)} for jpeg in jpegs)
    records = [data.encode_example(_specs(height, width), s).SerializeToString() for s in samples]
    folder.mkdir()
    for shard in range(_SHARDS):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for index in range(count // _SHARDS):
                writer.write(records[index % len(records)])
    return jpegs


def _decode(jpeg: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_jpeg(jpeg, 3, dct_method="INTEGER_ACCURATE")


def _ours(folder: Path, height: int, width: int, mode: str = "train") -> tf.data.Dataset:
    generator = data.DefaultRecordInputGenerator(folder, batch_size=_BATCH)
    generator.set_feature_specifications(_specs(height, width))
    return generator.create_dataset_input_fn(mode)({"seed": 0})


def _plain(folder: Path) -> tf.data.Dataset:
    """What the `tf.data` guide leads to: parse and decode each record, with autotuning."""
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "joints": tf.io.FixedLenFeature([7], tf.float32),
        "action": tf.io.FixedLenFeature([7], tf.float32),
    }

    def parse(record: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed = tf.io.parse_single_example(record, features)
        return {**parsed, "image": _decode(parsed["image"])}

    records = tf.data.TFRecordDataset(sorted(map(str, folder.iterdir())))
    samples = records.shuffle(_PLAIN_SHUFFLE).repeat().map(parse, tf.data.AUTOTUNE)
    return samples.batch(_BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def _decode_only(jpegs: list[bytes]) -> tf.data.Dataset:
    """Nothing but the decoder on every core: no files, no parsing, no checks, no loop."""

    def decode(batch: tf.Tensor) -> list[tf.Tensor]:
        return tf.stack([_decode(jpeg)[0, 0, 0] for jpeg in tf.unstack(batch)])

    batches = tf.data.Dataset.from_tensors([jpegs[i % len(jpegs)] for i in range(_BATCH)]).repeat()
    return batches.map(decode, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def _rates(datasets: dict[str, tf.data.Dataset], batches: int) -> dict[str, float]:
    """Each one's median rate. They take turns, so that a busy moment does not fall on one alone."""
    rates: dict[str, list[float]] = {name: [] for name in datasets}
    for _ in range(_ROUNDS):
        for name, dataset in datasets.items():
            iterator = iter(dataset)
            for _ in range(max(1, batches // 5)):
                next(iterator)
            start = time.perf_counter()
            for _ in range(batches):
                next(iterator)
            rates[name].append(batches * _BATCH / (time.perf_counter() - start))
            del iterator
    return {name: float(np.median(values)) for name, values in rates.items()}


def _throughput(
    folder: Path, height: int, width: int, count: int, batches: int
) -> dict[str, float]:
    jpegs = _write(folder, height, width, count)
    pipelines = {"ours": _ours(folder, height, width), "plain": _plain(folder)}
    rates = _rates({**pipelines, "decode": _decode_only(jpegs)}, batches)
    return {
        "ours_images_per_s": rates["ours"],
        "plain_images_per_s": rates["plain"],
        "decode_only_images_per_s": rates["decode"],
        "speedup_over_plain": rates["ours"] / rates["plain"],
        "ours_share_of_decode_only": rates["ours"] / rates["decode"],
        "plain_share_of_decode_only": rates["plain"] / rates["decode"],
    }


def _one_epoch(folder: Path, count: int) -> None:
    """Runs in a process of its own, so that its peak memory is its own."""
    start = time.perf_counter()
    for _ in _ours(folder, 64, 64).take(count // _BATCH):
        pass
    print(json.dumps([time.perf_counter() - start, peak_mb()]))


def _scaling(folder: Path, count: int) -> dict[str, float]:
    results = []
    for size in (count, 10 * count):
        _write(folder / str(size), 64, 64, size)
        command = [sys.executable, "-m", "benchmarks.data", str(folder / str(size)), str(size)]
        root = Path(__file__).parent.parent
        results.append(json.loads(subprocess.check_output(command, cwd=root)))
    (seconds, peak), (seconds_10x, peak_10x) = results
    return {
        "records": count,
        "epoch_s": seconds,
        "epoch_10x_s": seconds_10x,
        "time_ratio": seconds_10x / seconds,
        "peak_mb": peak,
        "peak_10x_mb": peak_10x,
    }


def _episode_writer(folder: Path, steps: int) -> dict[str, float]:
    """Two 640×480 cameras: the wait in a 30 Hz loop, and the rate with no pause at all."""
    pictures, waits = _pictures(480, 640, 2), []
    step = {"front": pictures[0], "wrist": pictures[1], "joints": np.zeros(7)}
    with data.EpisodeWriter(folder) as writer:
        writer.start_episode("paced")
        for _ in range(steps):
            start = time.perf_counter()
            writer.add_step(step)
            waits.append(time.perf_counter() - start)
            time.sleep(max(0, 1 / 30 - waits[-1]))
        start = time.perf_counter()
        writer.end_episode()
        end_seconds, start = time.perf_counter() - start, time.perf_counter()
        writer.start_episode("flat out")
        for _ in range(steps):
            writer.add_step(step)
        writer.end_episode()
    return {
        "add_step_p99_ms": 1000 * float(np.percentile(waits, 99)),
        "end_episode_ms": 1000 * end_seconds,
        "most_steps_per_s": steps / (time.perf_counter() - start),
    }


def run(quick: bool = False) -> dict[str, dict[str, float]]:
    scale = 1 if quick else 10
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        return {
            "jpeg_64x64": _throughput(folder / "small", 64, 64, 2000 * scale, 60 * scale),
            "jpeg_640x512": _throughput(folder / "large", 512, 640, 100 * scale, 3 * scale),
            "ten_times_the_data": _scaling(folder, 2000 * scale),
            "episode_writer": _episode_writer(folder / "episodes", 15 * scale),
            **passes.run(quick),
        }


if __name__ == "__main__":
    _one_epoch(Path(sys.argv[1]), int(sys.argv[2]))
