"""The devices and processes that a run is spread over."""

import contextlib
import functools
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tensor2robot._internal import optional
from tensor2robot.errors import ConfigError, did_you_mean

_log = logging.getLogger(__name__)
_PROBE = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_DISPLAY = ("0x10de", "0x03")  # A vendor, and the start of a class.


class Cluster:
    """The devices and processes that train together, and this process's part in them.

    Attributes:
      strategy: A `tf.distribute` strategy, or None for one device.
      is_chief: Whether this process is the one that writes.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy, self.is_chief = strategy, True
        self.has_peers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        if strategy is not None and self.has_peers:
            self.is_chief = bool(strategy.extended.should_checkpoint)
            self._sum = tf.function(self._sum_over_workers, autograph=False)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where variables are made."""
        return contextlib.nullcontext() if self.strategy is None else self.strategy.scope()

    def broadcast(self, *values: int) -> Sequence[int]:
        """Waits for every worker, and returns the values that the chief gave."""
        return self.total(*(value if self.is_chief else 0 for value in values))

    def total(self, *values: int) -> Sequence[int]:
        """Waits for every worker, and returns the sums of the values that they gave."""
        if not self.has_peers:
            return values
        return [round(value) for value in self._sum(tf.constant(values, tf.float64)).numpy()]

    def _sum_over_workers(self, values: tf.Tensor) -> tf.Tensor:
        assert self.strategy is not None
        share = values / len(self.strategy.extended.worker_devices)
        return self.strategy.reduce("SUM", self.strategy.run(tf.identity, (share,)), axis=None)


def report_devices(strategy: tf.distribute.Strategy | None) -> None:
    """Names the devices that will train, and says why if an NVIDIA card is not among them."""
    gpus = tf.config.get_visible_devices("GPU")
    if strategy is not None:
        _log.info(
            "Training on %d replicas, of which this process has %s",
            strategy.num_replicas_in_sync,
            ", ".join(strategy.extended.worker_devices),
        )
    elif gpus:
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")
        _log.info("Training on the first of %d GPUs: %s", len(gpus), name)
    else:
        _log.info("Training on the CPU")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and not tf.config.list_physical_devices("GPU"):
        _explain_unused_card()


@functools.cache
def _explain_unused_card() -> None:
    if not optional.list_nvidia_cards() and not _is_card_on_the_bus():
        return
    reason = "This build of TensorFlow has no CUDA."
    if tf.test.is_built_with_cuda():
        # Only TensorFlow's own log has the reason, once in a process, and it may have been off.
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        lines = [line.partition("] ")[2] or line for line in probe.stderr.splitlines()]
        found = [line for line in lines if re.search(r"cuda|cuinit|gpu|driver", line, re.I)]
        reason = "\n  ".join(dict.fromkeys(found)) or "It gives no reason."
    _log.warning(
        "This machine has an NVIDIA card, but TensorFlow cannot use it:\n  %s\nIt needs NVIDIA's "
        'driver, and in the Tensor2Robot checkout: pip install ".[cuda]". To choose the CPU, set '
        "CUDA_VISIBLE_DEVICES=-1.",
        reason,
    )


def _is_card_on_the_bus() -> bool:
    """Linux lists a card even if it has no driver."""
    ids = [
        (vendor.read_text().strip(), vendor.with_name("class").read_text()[:4])
        for vendor in _PCI_DEVICES.glob("*/vendor")
    ]
    return _NVIDIA_DISPLAY in ids


def _read_tf_config() -> dict[str, Any]:
    """The environment's `TF_CONFIG`, or {}."""
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"TF_CONFIG: expected JSON, found {text!r} ({error.msg})") from error
    parts = [config.get(k, {}) for k in ("cluster", "task")] if isinstance(config, dict) else [None]
    if not all(isinstance(part, dict) for part in parts):
        raise ConfigError(f'TF_CONFIG: expected {{"cluster": {{}}, "task": {{}}}}, found {text}')
    return dict(config)


def is_evaluator() -> bool:
    """Whether `TF_CONFIG` makes this process the one that follows checkpoints."""
    return bool(_read_tf_config().get("task", {}).get("type") == "evaluator")


def create_strategy(choice: Any) -> tf.distribute.Strategy | None:
    """The strategy that `train_eval_model.strategy`, or else `TF_CONFIG`, asks for."""
    if isinstance(choice, tf.distribute.Strategy):
        return choice
    if choice is None:
        cluster = _read_tf_config().get("cluster", {})
        workers = sum(len(cluster.get(kind, ())) for kind in ("chief", "worker", "ps"))
        return _multi_worker() if workers > 1 else None
    makers = {"mirrored": _mirrored, "multi_worker": _multi_worker, "tpu": _tpu}
    if not isinstance(choice, str) or choice not in makers:
        raise ConfigError(
            f"train_eval_model.strategy: expected one of {list(makers)} or a "
            f"tf.distribute.Strategy, found {choice!r}.{did_you_mean(str(choice), makers)}"
        )
    return makers[choice]()


# A model belongs to the strategy that built it, and a process can join a cluster only once. So each
# is made once, and serves every later call.


@functools.cache
def _mirrored() -> tf.distribute.Strategy:
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy([device.name for device in devices])


@functools.cache
def _multi_worker() -> tf.distribute.Strategy:
    config = _read_tf_config()
    cluster, task = config.get("cluster", {}), config.get("task", {})
    if "ps" in cluster:
        raise ConfigError('TF_CONFIG names parameter servers, which need engine="estimator"')
    if task.get("index") not in range(len(cluster.get(task.get("type"), ()))):
        raise ConfigError(
            "TF_CONFIG: expected a task that is in the cluster, such as "
            f'{{"type": "worker", "index": 0}}; found {task} and the cluster {cluster}'
        )
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise ConfigError(
            f"Cannot join the workers in TF_CONFIG ({error}). Create "
            "tf.distribute.MultiWorkerMirroredStrategy() before any TensorFlow op runs, and pass "
            "it as train_eval_model's strategy."
        ) from error


@functools.cache
def _tpu() -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            os.environ.get("TPU_NAME", "local")
        )
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, ImportError) as error:
        raise ConfigError(
            'strategy="tpu" found no TPU. Run on a TPU machine, or name one in TPU_NAME. '
            f"({str(error).strip().splitlines()[0]})"
        ) from error
