"""Keeps from the terminal what TensorFlow prints while it loads, before it reads its log level."""

import contextlib
import importlib.machinery
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

_LOG_LINE = re.compile(
    rb"WARNING: All log messages before absl|[IWE]\d{4} \d\d:|[\d-]{10} [\d:.]+: [IWE] "
)


@contextlib.contextmanager
def _without_log_lines() -> Iterator[None]:
    """C++ writes them to the descriptor itself. Whatever else is written there is passed on."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as terminal:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(terminal.fileno(), 2)
            held.seek(0)
            terminal.writelines(line for line in held if not _LOG_LINE.match(line))


class QuietTensorFlow:
    """On `sys.meta_path`, it quiets the import of TensorFlow, if a command ever comes to that."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            loader.exec_module = _without_log_lines()(loader.exec_module)
        return spec
