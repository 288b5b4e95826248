"""The keys of a batch of N tasks, each with C condition and I inference samples.

    features: condition/features/<k>  [N, C, ...]      labels: <k>  [N, I, ...]
              condition/labels/<k>    [N, C, ...]
              inference/features/<k>  [N, I, ...]

The features may also hold two bool masks that are in no spec, [N, C] and [N, I], which are False
for padding. This module imports nothing, so the robot uses it too.
"""

CONDITION_FEATURES = "condition/features"
CONDITION_LABELS = "condition/labels"
CONDITION_MASK = "condition/mask"
INFERENCE_FEATURES = "inference/features"
INFERENCE_MASK = "inference/mask"

# Among a task model's predictions for such a batch.
ADAPTED_OUTPUT = "full_inference_output"
UNADAPTED_OUTPUT = "full_inference_output_unconditioned"

# The prediction that is the action, unless a model names its outputs after its labels.
DEFAULT_OUTPUT = "inference_output"

# Among an adapted policy's predictions: above 1 for a sample that is unlike the demonstrations.
NOVELTY = "novelty"
# In a task's state: the demonstrated samples' embeddings, and the distance that is a novelty of 1.
KNOWN_POINTS, NOVELTY_UNIT = "novelty/embeddings", "novelty/scale"

# An optional feature of mode "infer": standard normals for a model that samples its action.
NOISE = "sampling_noise"
# Starts the key of the feature, and of the output, that holds what a label is relative to.
ORIGIN = "action_origin/"
# Starts the `data_format` of vectors that records and robots give as sentences.
TEXT = "text:"


def is_text(data_format: str | None) -> bool:
    """Whether a spec with this `data_format` holds encoded sentences."""
    return (data_format or "").startswith(TEXT)
