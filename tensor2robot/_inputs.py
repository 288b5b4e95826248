"""Marks the inputs of a model that its caller does not give as they are. Needs no TensorFlow."""

# An optional feature of mode "infer": standard normals for a model that samples its action.
NOISE = "sampling_noise"
# Starts the key of the feature, and of the output, that holds what a label is relative to.
ORIGIN = "action_origin/"
# Starts the `data_format` of vectors that records and robots give as sentences.
TEXT = "text:"


def is_text(data_format: str | None) -> bool:
    """Whether a spec with this `data_format` holds encoded sentences."""
    return (data_format or "").startswith(TEXT)
