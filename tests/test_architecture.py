"""The layout's rules, and the promise that a public name stays."""

import ast
import doctest
import importlib
import inspect
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "specs",
    "checkpoints",
    "data",
    "preprocessors",
    "layers",
    "models",
    "export",
    "predictors",
    "policies",
    "rollouts",
    "training",
    "bin",
    "testing",
    "utils",
    "meta_learning",
    "research",
]
SYSTEMS = sorted(path.parent.name for path in (ROOT / "research").glob("*/__init__.py"))
PUBLIC = [
    "",
    *(f".{name}" for name in LAYERS if name not in ("bin", "utils")),
    *(f".utils.{name}" for name in ("image", "tensorspec_utils", "tfdata", "train_eval")),
    *(f".research.{name}" for name in SYSTEMS),
    ".errors",
    ".randomness",
]


def sources(layer):
    return sorted((ROOT / "tensor2robot" / layer).rglob("*.py"))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_from_those_above_it(layer):
    forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], "utils"} - {layer}
    for path in sources(layer):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    top, second, *_ = f"{start}{alias.name}.".split(".")
                    assert top not in LAYERS, f"{path} must import it through tensor2robot"
                    assert top != "tensor2robot" or second not in forbidden, f"{path}: {second}"
                    assert (top, second) != ("gin", "tf"), path


def surface():
    """A line for each public name, with its parameters."""
    for suffix in PUBLIC:
        module = importlib.import_module(f"tensor2robot{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            function = value.__init__ if inspect.isclass(value) else value
            parameters = (
                inspect.signature(function).parameters if inspect.isfunction(function) else ()
            )
            yield " ".join([f"{module.__name__}.{name}", *(p for p in parameters if p != "self")])


def test_the_public_surface_changes_only_on_purpose():
    """After adding a name or a last parameter, run this with T2R_UPDATE_API=1. Remove nothing."""
    path = Path(__file__).with_name("public_api.txt")
    if os.environ.get("T2R_UPDATE_API"):
        path.write_text("".join(f"{line}\n" for line in surface()))
    assert list(surface()) == path.read_text().splitlines()


@pytest.mark.estimator
def test_the_estimator_engines_surface_changes_only_on_purpose():
    assert importlib.import_module("tensor2robot.training.estimator").__all__ == [
        "create_estimator",
        "create_input_fn",
        "create_model_fn",
        "create_serving_input_receiver_numpy_fn",
        "create_serving_input_receiver_tf_example_fn",
        "create_tpu_estimator",
        "export_saved_model",
    ]


def test_the_docstrings_examples_run():
    paths = [path for layer in LAYERS for path in sources(layer) if b">>> " in path.read_bytes()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)
