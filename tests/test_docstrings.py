"""A public docstring names every argument, what is returned and what is raised.

The source is read and not run, so `pytest tests/test_docstrings.py -k layers` needs no TensorFlow.
"""

import ast
import collections
import functools
import re

import pytest

from tests import sources

DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
# Keras, Gymnasium and Python's mappings document these.
FOREIGN = {"build", "call", "compute_output_shape", "from_config", "get_config"}
FOREIGN |= {"close", "render", "reset", "step"} | set(dir(dict))


def definition(module, name):
    """Follows imports to the (module, node) that defines a name, if it is a function or class."""
    body = sources.modules()[module].body
    if nodes := [node for node in body if isinstance(node, DEFINITIONS) and node.name == name]:
        return module, nodes[-1]
    for other in sources.own_imports(module):
        if other.split(".")[-1] == name and (home := sources.home_of(other)) != module:
            return definition(home, name)
    return None


def lineage(module, node):
    """Yields (module, node) for a class, and then for those of its ancestors that are ours."""
    yield module, node
    for base in node.bases:
        if found := definition(module, ast.unparse(base).split("[")[0]):
            yield from lineage(*found)


def parameters(function):
    found = function.args
    every = [*found.posonlyargs, *found.args, found.vararg, *found.kwonlyargs, found.kwarg]
    return [arg.arg for arg in every if arg and arg.arg not in ("self", "cls")]


def unnamed(names, text):
    """A name counts in backticks, or at the head of an entry under `Args:` or `Attributes:`."""
    heads = re.findall(r"^ +([\w*, ]+):", text, flags=re.MULTILINE)
    named = re.findall(r"\w+", " ".join([*heads, *re.findall(r"`([^`]+)`", text)]))
    return [f"`{name}`" for name in names if name not in named and not name.startswith("_")]


def is_property(function):
    return any("property" in ast.unparse(line) for line in function.decorator_list)


def omissions(function, text):
    """What `text` leaves unsaid of a function."""
    missing = unnamed(parameters(function), text)
    returns = ast.unparse(function.returns) if function.returns else "None"
    gives_something = returns not in ("None", "NoReturn") and not is_property(function)
    if gives_something and not re.search(r"\b([Rr]eturns|[Yy]ields)\b", text):
        missing.append("Returns")
    raised = [node.exc for node in ast.walk(function) if isinstance(node, ast.Raise) and node.exc]
    errors = {ast.unparse(getattr(error, "func", error)).split(".")[-1] for error in raised}
    errors = {name for name in errors if re.fullmatch(r"[A-Z]\w*Error", name)}
    return missing + sorted(name for name in errors - {"NotImplementedError"} if name not in text)


def methods(node):
    """By name. A property's setter is documented by its getter."""
    found = [method for method in node.body if isinstance(method, ast.FunctionDef)]
    kept = [m for m in found if not any(".setter" in ast.unparse(d) for d in m.decorator_list)]
    return {method.name: method for method in kept}


def class_omissions(module, node):
    """Yields (module, name, what is unsaid) for a class and the methods that it has or inherits."""
    family = list(lineage(module, node))
    text = ast.get_docstring(node) or ""
    if constructor := methods(node).get("__init__"):
        missing = omissions(constructor, f"{text}\n{ast.get_docstring(constructor)}")
    elif re.search(
        "dataclass|NamedTuple", str([*map(ast.unparse, node.decorator_list + node.bases)])
    ):
        missing = unnamed([f.target.id for f in node.body if isinstance(f, ast.AnnAssign)], text)
    else:
        missing = []
    yield module, node.name, missing if text else ["a docstring"]

    overview = "\n".join(ast.get_docstring(ancestor) or "" for _, ancestor in family)
    versions = collections.defaultdict(list)
    for home, ancestor in family:
        for name, method in methods(ancestor).items():
            if not name.startswith("_") or name == "__call__":
                versions[name].append((home, f"{ancestor.name}.{name}", method))
    for name, found in versions.items():
        # An override may say only how it differs, so the first version of a method is held to it.
        home, title, first = found[-1]
        text = "\n".join(filter(None, (ast.get_docstring(method) for *_, method in found)))
        is_foreign = name in FOREIGN | {"__call__"} and family[-1][1].bases
        if not is_foreign and not (is_property(first) and not unnamed([name], overview)):
            yield home, title, omissions(first, text) if text else ["a docstring"]


def public_names():
    """Yields (module, name) for all that an `__all__` lists."""
    for module, tree in sources.modules().items():
        for node in tree.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                yield from ((module, name) for name in ast.literal_eval(node.value))


@functools.cache
def faults():
    """A line for each docstring that falls short, by package. A sound package has an empty set."""
    lines = collections.defaultdict(set)
    for module, node in {definition(*name) for name in public_names()} - {None}:
        if isinstance(node, ast.ClassDef):
            found = class_omissions(module, node)
        else:
            text = ast.get_docstring(node)
            found = [(module, node.name, omissions(node, text) if text else ["a docstring"])]
        for home, name, missing in found:
            line = {f"{home}: {name} lacks {', '.join(missing)}"} if missing else set()
            lines[sources.package_of(home)] |= line
    return lines


@pytest.mark.parametrize("package", sorted(faults()))
def test_public_docstrings_name_arguments_results_and_errors(package):
    if faults()[package]:
        pytest.fail("\n".join(sorted(faults()[package])), pytrace=False)


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("Scales the size by a factor.", ["`size`", "`factor`", "Returns", "SpecError"]),
        ("Returns `size` times `factor`.", ["SpecError"]),
        ("Returns it.\n\nArgs:\n  size: A.\n  factor: B.\n\nRaises:\n  SpecError: C.", []),
    ],
)
def test_the_check_finds_what_a_docstring_leaves_out(text, missing):
    (function,) = ast.parse("def scale(size, *, factor) -> int: raise errors.SpecError('')").body
    assert omissions(function, text) == missing


def test_the_check_reaches_names_through_stubs_and_packages():
    assert ("specs.__init__", "TensorSpecStruct") in public_names()
    assert definition("__init__", "TensorSpecStruct")[0] == "specs.struct"
    assert {"data", "layers", "meta_learning", "research.qtopt"} < set(faults())
