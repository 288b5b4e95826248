"""Runs the manual's examples.

A page's blocks run in order, in the current folder. One that starts with `# NAME.py` or
`# NAME.gin` is saved as that file. Other `python` blocks share their variables, other `gin` blocks
must parse, and each line of an `sh` block is a `t2r` command that must succeed. A `console` block
installs, or needs the reader's own data or machines: tests of its subject run it where they can.
"""

import contextlib
import importlib
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import gin

import tensor2robot
import tensor2robot.meta_learning.experiments  # As `t2r run` does, for its gin files.
from tensor2robot.bin import t2r

ROOT = Path(__file__).parents[2]
_PORT = re.compile(r"\b8000\b")


def read_blocks(page):
    """The (language, text) of a page's fenced blocks. `page` is relative to docs/."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, flags=re.DOTALL | re.MULTILINE)


def code_blocks(page, language):
    return [text for own, text in read_blocks(page) if own == language]


def split_commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def run_command(words):
    gin.clear_config()
    assert words[0] == "t2r" and t2r.run(words[1:]) == 0, words
    gin.clear_config()


@contextlib.contextmanager
def serve(words, python=sys.executable, **options):
    """Runs a `t2r serve` command, and yields the free port that it took."""
    command = [python, "-m", "tensor2robot.bin.t2r", *words[1:], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process.stdout.readline().strip().rpartition(":")[2]
        finally:
            process.kill()


def run_page(page):
    """Runs a page, and returns its variables."""
    Path("test_data").symlink_to(ROOT / "test_data")
    module, port = types.ModuleType("example"), None
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]))
        sys.modules[module.__name__] = module
        for number, (language, text) in enumerate(read_blocks(page)):
            if file := re.match(r"# (\w+)\.(py|gin)\n", text):
                Path(f"{file[1]}.{file[2]}").write_text(text, encoding="utf-8")
                stack.callback(sys.modules.pop, file[1], None)
            if language == "python" and file:
                importlib.invalidate_caches()
                with gin.config.interactive_mode():  # Another test may have imported its classes.
                    importlib.import_module(file[1])
            elif language == "python":
                source = Path(f"example_{number}.py").resolve()  # AutoGraph and tracebacks read it.
                source.write_text(_PORT.sub(port, text) if port else text, encoding="utf-8")
                exec(compile(source.read_text(encoding="utf-8"), source, "exec"), vars(module))
            elif language == "gin":
                tensor2robot.parse_gin_config([], [text])
                gin.clear_config()
            elif language == "sh":
                for words in split_commands(text):
                    if words[:2] == ["t2r", "serve"]:
                        port = stack.enter_context(serve(words))
                    else:
                        run_command(words)
            else:
                assert language in ("console", "text", "toml"), language
    return vars(module)
