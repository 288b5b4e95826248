"""Reads the examples in the docs, so that tests can run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def code_blocks(page, language):
    """The texts of a page's fenced blocks in one language. `page` is relative to docs/."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, flags=re.DOTALL | re.MULTILINE)
