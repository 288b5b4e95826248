import keras
import pytest


@pytest.fixture
def float64():
    """Makes new Keras layers compute in float64."""
    keras.backend.set_floatx("float64")
    keras.mixed_precision.set_global_policy("float64")
    yield
    keras.backend.set_floatx("float32")
    keras.mixed_precision.set_global_policy("float32")
