import pytest
import tensorflow as tf


@pytest.fixture
def engine():
    """The Estimator where there is one, so that a test marked `both_engines` meets each."""
    return "estimator" if tf.__version__.startswith("2.15.") else "default"
