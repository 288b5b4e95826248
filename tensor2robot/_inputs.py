"""Marks the inputs of a model that a predictor supplies. Needs no TensorFlow."""

# An optional feature of mode "infer": standard normals for a model that samples its action.
NOISE = "sampling_noise"
# Starts the `data_format` of vectors that records and robots give as sentences.
TEXT = "text:"


def is_text(data_format: str | None) -> bool:
    """Whether a spec with this `data_format` holds encoded sentences."""
    return (data_format or "").startswith(TEXT)
