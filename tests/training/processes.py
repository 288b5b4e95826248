"""Jobs that run in processes of their own.

Each is forked from a server that has imported TensorFlow but run no op, so it starts at once and
can still choose its devices.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import time

import pytest
import tensorflow as tf

from tensor2robot.data import GeneratorInputGenerator
from tensor2robot.errors import ConfigError, T2RError
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.models.optimizers import create_adam_optimizer
from tensor2robot.training import AsyncExportHookBuilder
from tests.support.jobs import ACTIONS, STATES, Events, Rows, noisy, train
from tests.support.toys import Reach, normalized_mlp

PATIENCE_SECS = 600
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tensor2robot.training", __name__])


@contextlib.contextmanager
def started(function, *args):
    process = _context.Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE_SECS)
    return process.exitcode


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.001)


def random_job(model_dir, steps, exports=False, **options):
    hooks = [AsyncExportHookBuilder(model_dir / "export", save_secs=0)] if exports else []
    train(noisy(), model_dir, steps, hooks=hooks, **options)


def job_that_saves_often(model_dir, exports):
    random_job(model_dir, 10**9, exports, save_checkpoints_steps=3, keep_checkpoint_max=1)


def _tasks():
    while True:
        for start in range(16):
            x, y = STATES[start : start + 6], ACTIONS[start : start + 6] * (1 + start % 3)
            features = {
                "condition/features/state": x[:3],
                "condition/labels/action": y[:3],
                "inference/features/state": x[3:],
            }
            yield features, {"action": y[3:]}


def meta_job(model_dir, **options):
    """20 steps of MAML on four tasks a batch, with batch norm, dropout, and clipping that bites."""
    adam = create_adam_optimizer(0.01, epsilon=0.01, global_clipnorm=0.5)
    model = MAMLModel(Reach(normalized_mlp), create_optimizer_fn=adam, use_avg_model_params=True)
    train(model, model_dir, 20, GeneratorInputGenerator(_tasks, batch_size=4), **options)


def on_two_devices(job, model_dir, options):
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    job(model_dir, strategy="mirrored", **options)


def dense_job(model_dir, **options):
    """20 steps of Adam with clipping that bites."""
    adam = create_adam_optimizer(0.01, epsilon=0.01, global_clipnorm=0.5)
    train(Reach(create_optimizer_fn=adam, use_avg_model_params=True), model_dir, 20, **options)


def unshareable_jobs(model_dir, **options):
    with pytest.raises(ConfigError, match="multiple of 2, found 3"):
        train(Reach(), model_dir, 1, Rows(batch_size=3), **options)
    model = Reach()
    model.build()
    with pytest.raises(ConfigError, match="built outside the strategy"):
        train(model, model_dir, 1, **options)


def worker(model_dir, ports, index, signal_at_10, options):
    """One of several workers on `dense_job`. It may send itself a signal after step 10."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    at = {10: lambda run: signal.raise_signal(signal_at_10)} if signal_at_10 else {}
    try:
        dense_job(model_dir, hooks=[Events(every_steps=5, at=at)], **options)
    except T2RError as error:
        (model_dir.parent / f"error-{index}.txt").write_text(str(error))
        raise SystemExit(1) from error
