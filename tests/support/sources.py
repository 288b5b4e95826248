"""The package's source, for tests that read it without running it."""

import ast
import functools
from pathlib import Path

ROOT = Path(__file__).parents[2]


@functools.cache
def modules():
    """Each module's syntax tree, by its name under `tensor2robot`. A lazy package's is its stub."""
    trees = {}
    for folder in ("tensor2robot", "meta_learning", "research"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT).with_suffix("").parts[folder == "tensor2robot" :]
            stub = path.with_suffix(".pyi")
            trees[".".join(parts)] = ast.parse((stub if stub.exists() else path).read_bytes())
    return trees


def package_of(module):
    """Each research system is a package. So is each module at the top."""
    first, second, *_ = [*module.split("."), ""]
    is_system = first == "research" and f"research.{second}.__init__" in modules()
    return f"{first}.{second}" if is_system else first


def imports(module):
    """Yields the dotted name of all that a module imports, in functions and for types too."""
    for node in ast.walk(modules()[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["tensor2robot", *module.split(".")][: -node.level] if node.level else []
            start = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{start}.{alias.name}" for alias in node.names)


@functools.cache
def own_imports(module):
    """Those from `tensor2robot`, without that word."""
    names = imports(module)
    return [name.split(".", 1)[1] for name in names if name.startswith("tensor2robot.")]


def home_of(name):
    """The module that defines a dotted name. A package that only passes it on is passed over."""
    package, _, last = name.rpartition(".")
    for module in (name, f"{name}.__init__", package):
        if module in modules():
            return module
    initializer = f"{package}.__init__".lstrip(".")
    passed_on = [other for other in own_imports(initializer) if other.endswith(f".{last}")]
    return home_of(passed_on[0]) if passed_on else initializer
