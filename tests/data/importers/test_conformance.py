import itertools
import pkgutil

import pytest

from tensor2robot.data.importers import Episode, formats
from tensor2robot.testing import check_importer
from tests.data.importers import sources

SOURCES = {
    "hdf5": [lambda path: sources.write_robomimic(path.with_suffix(".h5"), 3), sources.write_aloha],
    "images": [sources.write_images],
    "lerobot": [lambda path, v=v: sources.write_lerobot(path, v) for v in ("v2.1", "v3.0")],
    "rosbag": [lambda path, s=s: sources.write_bag(path / "a", s).parent for s in ("bag", "mcap")],
    "zarr": [sources.write_zarr],
}


def test_no_importer_is_left_out():
    names = {module.name for module in pkgutil.iter_modules(formats.__path__)}
    assert {name for name in names if not name.startswith("_")} == set(SOURCES)


@pytest.mark.parametrize(("name", "write"), [(n, write) for n in SOURCES for write in SOURCES[n]])
def test_our_importers_conform(tmp_path, name, write):
    check_importer(name, write(tmp_path / "source"))


def _reads_litter(path):
    return (Episode({"x": list(file.read_bytes())}) for file in sorted(path.glob("*.log")))


def _wanders(path, counter=itertools.count()):  # noqa: B008
    yield Episode({"x": [next(counter)]})


def _writes(path):
    (path / "cache").touch()
    yield Episode({"x": [1]})


def _loses_a_stream(path):
    yield from (Episode({"x": [x], "y": [0]}) for x in (1, 1.5))


def _invents(path):
    yield Episode({"x": [1]})


@pytest.mark.parametrize(
    ("importer", "fault"),
    [
        (_reads_litter, "takes files such as .DS_Store"),
        (_wanders, "the second time"),
        (_writes, "changes its source"),
        (_loses_a_stream, "do not give back: episode 1 differs in 'x'"),
        (_invents, "path that does not exist"),
        (lambda path: [], "no episodes"),
    ],
)
def test_the_check_names_each_fault(tmp_path, importer, fault):
    (tmp_path / "a.log").write_text("abc")
    with pytest.raises(AssertionError, match=fault):
        check_importer(importer, tmp_path)
