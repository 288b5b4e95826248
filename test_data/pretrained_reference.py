"""Writes `pretrained_reference.json`: features from the publishers' own implementations.

Run it in an environment of its own, with `torch`, `torchvision`, `timm` and `transformers`. The
tests give `layers.PretrainedEncoder` the same picture, and compare.
"""

import json
from pathlib import Path

import numpy as np

NUM_KEPT = 24
# The arguments of `PretrainedEncoder`.
CASES = [
    {"model": "timm/resnet18.a1_in1k"},
    {"model": "timm/resnet18.a1_in1k", "last_stage": 2, "readout": "maps", "input_size": [75, 96]},
    {"model": "timm/resnet50.a1_in1k", "input_size": [96, 96]},
    {"model": "facebook/dinov2-small"},
    {"model": "facebook/dinov2-small", "last_stage": 3, "readout": "maps", "input_size": [56, 98]},
]


def picture(case: dict) -> np.ndarray:
    """Waves of colour with some noise, as uint8 at the size that the network takes."""
    random = np.random.RandomState(0)
    rows, columns = np.indices(case.get("input_size", [224, 224]))[..., None]
    waves = np.sin(rows / [9, 17, 31] + 1) * np.cos(columns / [23, 7, 13])
    return (128 + 100 * waves + random.uniform(-25, 25, waves.shape)).astype(np.uint8)


def kept(features: np.ndarray) -> np.ndarray:
    """The largest entry, and others from all over."""
    flat = features.ravel()
    return np.append(flat[np.linspace(0, flat.size - 1, NUM_KEPT).astype(int)], flat.max())


def timm_features(case: dict) -> np.ndarray:
    import timm
    import torch

    model = timm.create_model(f"hf_hub:{case['model']}", pretrained=True).eval()
    pixels = (picture(case) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    pixels = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
    if "last_stage" not in case:
        return model.forward_head(model.forward_features(pixels), pre_logits=True).detach().numpy()
    [maps] = model.forward_intermediates(pixels, [case["last_stage"]], intermediates_only=True)
    return maps.permute(0, 2, 3, 1).detach().numpy()


def transformers_features(case: dict) -> np.ndarray:
    import transformers

    model = transformers.Dinov2Model.from_pretrained(case["model"]).eval()
    processor = transformers.BitImageProcessorPil.from_pretrained(case["model"])
    inputs = processor(picture(case), do_resize=False, do_center_crop=False, return_tensors="pt")
    outputs = model(**inputs, output_hidden_states=True)
    if "last_stage" not in case:
        return outputs.pooler_output.detach().numpy()
    patches = model.layernorm(outputs.hidden_states[case["last_stage"]])[:, 1:]
    grid = [side // model.config.patch_size for side in case["input_size"]]
    return patches.reshape(1, *grid, -1).detach().numpy()


def published_features(case: dict) -> np.ndarray:
    return (timm_features if case["model"].startswith("timm/") else transformers_features)(case)


if __name__ == "__main__":
    lines = [
        json.dumps({"shape": found.shape, "kept": kept(found).astype(float).round(5).tolist()})
        for found in map(published_features, CASES)
    ]
    Path(__file__).with_suffix(".json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
