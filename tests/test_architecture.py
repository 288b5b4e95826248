"""The layout's rules, and the list of public names."""

import ast
import collections
import doctest
import graphlib
import importlib
import inspect
import os
from pathlib import Path

import pytest

from tests.support import sources
from tests.support.sources import ROOT

LAYERS = [
    "_internal",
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
    "serving",
    "training",
    "utils",
    "meta_learning",
    "teaching",
    "testing",
    "research",
    "bin",
]
SYSTEMS = sorted(path.parent.name for path in (ROOT / "research").glob("*/__init__.py"))
REMOTE = "tensor2robot.serving.client.RemotePredictor"
PRIVATE = ("_internal", "bin", "utils")
PUBLIC = [
    "",
    *(
        f".{name}"
        for name in LAYERS
        if name not in PRIVATE and f"{name}.__init__" in sources.modules()
    ),
    *(f".research.{name}" for name in SYSTEMS),
    ".data.importers",
    ".errors",
    ".randomness",
]


# The TF1 library's programs use these in their subclasses, so they are public despite their names.
PROTECTED = {
    "_feature_spec",
    "_label_spec",
    "_model_feature_specification_fn",
    "_model_label_specification_fn",
    "_preprocess_fn",
    "_select_inference_output",
    "_transform_in_feature_specification",
    "_transform_in_label_specification",
}


def test_every_package_has_its_place_in_the_order():
    packages = {module.split(".")[0] for module in sources.modules() if "." in module}
    assert packages <= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_from_those_above_it(layer):
    forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], "utils"} - {layer}
    for module in (m for m in sources.modules() if m.startswith(f"{layer}.")):
        for name in sources.imports(module):
            if (module, name) == ("predictors.loading", REMOTE):  # `load_predictor` takes a URL.
                continue
            top, second, *_ = f"{name}.".split(".")
            assert top not in LAYERS, f"{module} must import {name} through tensor2robot"
            assert top != "tensor2robot" or second not in forbidden, f"{module}: {name}"
            assert (top, second) != ("gin", "tf"), module


def is_private(name):
    is_named_tuples = name in ("_asdict", "_fields", "_replace")
    return name.startswith("_") and not name.endswith("__") and not is_named_tuples


def attributes(tree):
    """Yields (name, whether it is defined here) for each attribute, method and variable."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            yield node.attr, is_own and isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, True
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, True
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", "")), False


def test_no_package_uses_anothers_underscore_names():
    """`_internal` is for all. Its own underscore names are not."""
    owners, found = collections.defaultdict(set), set()
    for module, tree in sources.modules().items():
        for name, is_defined in attributes(tree):
            if is_defined and is_private(name) and name not in PROTECTED:
                owners[name].add(sources.package_of(module))
    for module, tree in sources.modules().items():
        package = sources.package_of(module)
        for name in sources.own_imports(module):
            if sources.package_of(name) != package and any(map(is_private, name.split(".")[1:])):
                found.add(f"{module} imports {name}")
        if module == "_internal.compat":  # Its underscore names are TensorFlow's and Keras's.
            continue
        for name, _ in attributes(tree):
            if name in owners and package not in owners[name]:
                found.add(f"{module} uses {name} of {sorted(owners[name])}")
    assert owners and not found, "\n".join(sorted(found))


def test_no_import_circle_remains():
    """An import inside a function, or for types alone, counts too."""
    graph = {
        module: {sources.home_of(name) for name in sources.own_imports(module)} - {module}
        for module in sources.modules()
    }
    assert "specs.tensor_spec" in graph["specs.structure"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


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
    """After adding a name or a last parameter, run this with T2R_UPDATE_API=1."""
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
    trees = sources.modules().items()
    names = [f"tensor2robot.{module}" for module, tree in trees if ">>> " in ast.dump(tree)]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


def test_public_functions_and_classes_say_what_they_are_for():
    modules = [importlib.import_module(f"tensor2robot{suffix}") for suffix in PUBLIC]
    values = [getattr(module, name) for module in modules for name in module.__all__]
    defined = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    assert len(defined) > 100
    assert not [value.__name__ for value in defined if not value.__doc__]
