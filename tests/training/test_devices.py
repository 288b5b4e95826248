"""What training says of its devices. Stand-ins take the place of a GPU and its driver."""

import logging
import os

import pytest
import tensorflow as tf

from tensor2robot.training import devices
from tests.support.jobs import linear, train


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    """A machine with no card, in a folder that stands for both its programs and its PCI bus."""
    caplog.set_level(logging.INFO, "tensor2robot")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    log = "E0000 cuda_platform.cc:51] failed call to cuInit: 803\\nI0000 port.cc:153] oneDNN is on"
    monkeypatch.setattr(devices, "_PROBE", f"import sys; sys.stderr.write('{log}')")
    devices._explain_unused_card.cache_clear()
    return tmp_path


def add_driver(machine):
    (machine / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4 (UUID: GPU-1)'\n")
    os.chmod(machine / "nvidia-smi", 0o755)


def add_bare_card(machine):
    (machine / "0000").mkdir()
    (machine / "0000/vendor").write_text("0x10de\n")
    (machine / "0000/class").write_text("0x030200\n")


def test_training_names_its_device(machine, caplog, monkeypatch):
    train(linear(), machine / "run", 0)
    assert "Training on the CPU" in caplog.text and "NVIDIA" not in caplog.text
    for name in ("list_physical_devices", "get_visible_devices"):
        monkeypatch.setattr(tf.config, name, lambda kind: ["a", "b"])
    details = {"a": {"device_name": "NVIDIA T4"}}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details.get)
    devices.report_devices(None)
    assert "Training on the first of 2 GPUs: NVIDIA T4" in caplog.text


@pytest.mark.parametrize("add_card", [add_driver, add_bare_card])
def test_a_card_that_tensorflow_cannot_use_gets_its_reason(machine, caplog, monkeypatch, add_card):
    add_card(machine)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    devices.report_devices(None)
    assert "NVIDIA" not in caplog.text
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    devices.report_devices(None)
    assert "cannot use it:\n  failed call to cuInit: 803\nIt needs" in caplog.text
