"""The split of Vinyals et al. (2016): 1,028 training, 172 validation and 423 test characters."""

from collections.abc import Iterable

_VALIDATION = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_TEST = (
    "Kannada",
    "Keble",
    "Malayalam",
    "Manipuri",
    "Mongolian",
    "Old_Church_Slavonic_(Cyrillic)",
    "Oriya",
    "Sylheti",
    "Syriac_(Serto)",
    "Tengwar",
    "Tibetan",
    "ULOG",
)


def split_characters(names: Iterable[str]) -> dict[str, list[str]]:
    """Sorts names that end in `<alphabet>/<character>` into "train", "validation" and "test"."""
    subsets: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for name in names:
        alphabet, character = f"/{name}".split("/")[-2:]
        is_test = alphabet in _TEST or (alphabet == "Gurmukhi" and character >= "character42")
        subset = "test" if is_test else "validation" if alphabet in _VALIDATION else "train"
        subsets[subset].append(name)
    return subsets
