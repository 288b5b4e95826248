"""Every released name, argument, default, gin name and flag is still there."""

import json
import subprocess
import sys

import pytest

from tests.releases import surface


@pytest.mark.both_engines
def test_what_was_released_is_a_subset_of_todays_surface(test_data):
    name = "surface_estimator.json" if surface.has_estimator() else "surface.json"
    released = json.loads((test_data / "release_0.1.0" / name).read_text())
    command = [sys.executable, "-m", surface.__name__]
    done = subprocess.run(command, cwd=test_data.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = list(surface.breaks(released, json.loads(done.stdout)))
    assert released and not found, "\n".join(found)


OLD = {
    "order": ["a", "b"],
    "defaults": {"a": surface.REQUIRED, "b": "1"},
    "bases": ["Base"],
    "abstract": [],
    "choices": ["x", "y"],
    "values": "+",
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": ["b", "a"]}, "in that order"),
        ({"defaults": {"a": surface.REQUIRED}}, "has lost b"),
        ({"defaults": OLD["defaults"] | {"b": "2"}}, "b was 1 by default"),
        ({"defaults": OLD["defaults"] | {"c": surface.REQUIRED}}, "now requires c"),
        ({"bases": []}, "no longer a"),
        ({"abstract": ["act"]}, "now abstract"),
        ({"choices": ["x"]}, "no longer takes"),
        ({"values": None}, "took + values"),
    ],
)
def test_a_break_is_named(change, message):
    (line,) = surface.breaks({"f": OLD}, {"f": OLD | change})
    assert message in line


def test_additions_are_no_break_but_a_removal_is():
    wider = {"order": ["a", "b", "c"], "defaults": {"a": "0", "b": "1", "c": "2"}, "choices": None}
    assert not list(surface.breaks({"f": OLD}, {"f": OLD | wider, "g": {}}))
    assert list(surface.breaks({"f": OLD}, {})) == ["f is gone"]
