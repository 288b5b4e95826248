"""Packages whose names load on first use."""

import ast
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns a package's `__getattr__` and `__dir__`.

    The `from ... import ...` lines under the package's `if TYPE_CHECKING:` say where each name
    lives, so type checkers and the running program read one list.
    """
    module = sys.modules[package]

    @functools.cache
    def homes() -> dict[str, str]:
        source = Path(str(module.__file__)).read_bytes()
        blocks = [n for n in ast.parse(source).body if isinstance(n, ast.If)]
        imports = [n for block in blocks for n in block.body if isinstance(n, ast.ImportFrom)]
        return {alias.name: str(line.module) for line in imports for alias in line.names}

    def get(name: str) -> Any:
        if name in homes():
            value = getattr(importlib.import_module(homes()[name]), name)
            setattr(module, name, value)
            return value
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted(module.__all__)
