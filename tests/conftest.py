import importlib.metadata
import importlib.util
import os
import signal
from pathlib import Path

import gin
import hypothesis
import pytest

import tensor2robot

tensor2robot.configure_tensorflow()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
hypothesis.settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.


def pytest_runtest_setup(item):
    has_estimator = importlib.metadata.version("tensorflow").startswith("2.15.")
    if item.get_closest_marker("estimator") and not has_estimator:
        pytest.skip("needs TensorFlow 2.15: run `make test-estimator`")
    if item.get_closest_marker("metaworld") and not importlib.util.find_spec("metaworld"):
        pytest.skip("needs Meta-World: run `make test-metaworld`")


@pytest.fixture(autouse=True)
def clean_gin():
    yield
    gin.clear_config()


@pytest.fixture(scope="session")
def samples():
    """The folder of files that other people made."""
    if not os.environ.get("T2R_SAMPLES"):
        pytest.skip("T2R_SAMPLES does not name the folder of outside sample files")
    return Path(os.environ["T2R_SAMPLES"]).resolve()


@pytest.fixture(scope="session")
def test_data():
    """The folder of this project's own fixtures."""
    return Path(__file__).parent.parent / "test_data"
