"""The manual's links lead somewhere, and its lists are whole."""

import re

import pytest

from tensor2robot.bin.t2r import COMMANDS
from tests.support import sources
from tests.support.docs import ROOT

PATTERNS = ("*.md", "docs/*.md", "research/**/*.md", "meta_learning/**/*.md", "benchmarks/*.md")
PAGES = sorted(path for pattern in PATTERNS for path in ROOT.glob(pattern))


def prose(path):
    """A page without its blocks of code."""
    return re.sub(r"^```.*?^```$", "", path.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), flags=re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize(
    ("page", "folder"), [("docs/architecture.md", "tensor2robot"), ("CONTRIBUTING.md", ".")]
)
def test_the_files_that_the_maps_name_exist(page, folder):
    names = re.findall(r"`([\w/]+(?:\.py|/))`", prose(ROOT / page))
    assert names and [name for name in names if not (ROOT / folder / name).exists()] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_the_reference_lists_every_command_package_and_make_target():
    (targets,) = re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), flags=re.M)
    names = [
        *(f"`t2r {command}" for command in COMMANDS),
        *(f"`make {target}" for target in targets.split()),
        *(f"`{module.split('.')[0]}`" for module in sources.modules() if "." in module),
    ]
    reference = prose(ROOT / "docs/reference.md")
    assert {name for name in names if name not in reference} == set()
