"""Tiny models with random weights, in the files that publishers use."""

import json

import numpy as np
import pytest

NORMALIZATION = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]


def _write(folder, shapes, **configs):
    random = np.random.default_rng(0)
    arrays = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    arrays = {k: np.float32(1 + v**2 if v.ndim == 1 else v) for k, v in arrays.items()}
    folder.mkdir(exist_ok=True)
    pytest.importorskip("safetensors.numpy").save_file(arrays, folder / "model.safetensors")
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return str(folder)


def tiny_resnet(folder):
    units = [("conv1", "bn1", (4, 3, 7, 7))]
    for at in (f"layer{number}.0" for number in range(1, 5)):
        units += [(f"{at}.conv{n}", f"{at}.bn{n}", (4, 4, 3, 3)) for n in (1, 2)]
        units += [(f"{at}.downsample.0", f"{at}.downsample.1", (4, 4, 1, 1))] * (at != "layer1.0")
    shapes = {f"{conv}.weight": shape for conv, _, shape in units}
    for name in ("weight", "bias", "running_mean", "running_var"):
        shapes |= {f"{norm}.{name}": (4,) for _, norm, _ in units}
    settings = {"input_size": [3, 32, 32], "mean": NORMALIZATION[0], "std": NORMALIZATION[1]}
    return _write(folder, shapes, config={"architecture": "resnet18", "pretrained_cfg": settings})


def tiny_dinov2(folder):
    kernels = {"layernorm": (8,), "embeddings.patch_embeddings.projection": (8, 3, 4, 4)}
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 10, 8)}
    attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    for at in ("encoder.layer.0", "encoder.layer.1"):
        dense = (*attention, "attention.output.dense", "mlp.fc1", "mlp.fc2")
        kernels |= {f"{at}.{name}": (8, 8) for name in dense}
        kernels |= {f"{at}.norm{n}": (8,) for n in (1, 2)}
        shapes |= {f"{at}.layer_scale{n}.lambda1": (8,) for n in (1, 2)}
    for name, shape in kernels.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (8,)}
    config = {"model_type": "dinov2", "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
    settings = dict(zip(("image_mean", "image_std"), NORMALIZATION, strict=True))
    settings["crop_size"] = {"height": 8, "width": 8}
    return _write(folder, shapes, config=config, preprocessor_config=settings)
