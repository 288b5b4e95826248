"""Many ways to ask for a task, and reading its skill and colour from one."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensor2robot.errors import check_choice
from tensor2robot.research.bcz.environment import SKILLS, Task
from tensor2robot.research.simulation.things import COLORS


# No two subsets share a verb, a noun or a way of asking.
class _Words(NamedTuple):
    """Choices, with "|" between them. `names` are of colours and places, beside the plain ones."""

    openings: str
    nouns: str
    lifts: str
    moves: str
    names: dict[str, str]


_PLAIN = {"left": "to the left", "right": "to the right", "mat": "on the mat"}
_WORDS = {
    "train": _Words(
        openings="||||please|now|can you|robot,|i want you to|go and|next,|your task is to|just|"
        "quickly|carefully|try to|you should|hey,|first|will you|be so good as to|go ahead and",
        nouns="object|thing|one|toy|block|shape|part|gadget|gizmo|figure|token|chunk|model|unit|"
        "component|article|doodad|tile|brick|bit|lump|device|prop|tool|element|ornament|plaything|"
        "thingy|marker|sample|contraption|bauble|knickknack|chip|peg",
        lifts="pick up {}|lift {}|raise {} into the air|hold {} up high|get {} off the table|"
        "take {} up|raise {}|lift {} up|move {} upwards|put {} in the air|haul {} up|hike {} up|"
        "keep {} above the table|carry {} straight up|suspend {}|pluck {} up|levitate {}|boost {}",
        moves="move|put|take|place|carry|push|set|drag|get|send|transfer|leave|position|nudge|lay|"
        "transport|haul|steer|guide|shove|park|deposit|scoot|convey|stick|hold",
        names={
            "red": "ruby|cherry|reddish|blood-colored|tomato|rose|maroon|burgundy|vermilion|fiery",
            "green": "lime|mint|greenish|grassy|olive|leafy|moss|forest|pea|verdant|chartreuse",
            "blue": "cobalt|sapphire|bluish|sky|ocean|cerulean|denim|indigo|ultramarine|cyan",
            "yellow": "lemon|mustard|yellowish|banana|sunny|canary|blond|honey|buttery|saffron",
            "white": "chalky|pearl|whitish|milky|cream|pale|frosty|alabaster|bleached|porcelain",
            "purple": "plum|magenta|purplish|grape|lilac|mauve|amethyst|orchid|eggplant",
            "left": "on the left|left|to the far left|at the left edge|towards the left|leftmost|"
            "to the left-hand side|over left",
            "right": "on the right|right|to the far right|at the right edge|towards the right|"
            "rightmost|to the right-hand side|over right",
            "mat": "onto the mat|to the mat|on the cloth|on the placemat|onto the pad|on the towel|"
            "to the blanket|onto the doormat",
        },
    ),
    "validation": _Words(
        openings="kindly|would you|time to",
        nouns="piece|widget",
        lifts="hoist {}|pull {} upward|heave {} skyward",
        moves="shift|bring|drop",
        names={
            "red": "scarlet",
            "green": "jade",
            "blue": "azure",
            "yellow": "amber",
            "white": "snowy",
            "purple": "lavender",
            "left": "leftwards",
            "right": "rightwards",
            "mat": "on the carpet",
        },
    ),
    "test": _Words(
        openings="could you|let's|i need you to",
        nouns="item|trinket",
        lifts="elevate {}|hold {} aloft|grab {} and go higher",
        moves="slide|relocate|deliver",
        names={
            "red": "crimson",
            "green": "emerald",
            "blue": "navy",
            "yellow": "golden",
            "white": "ivory",
            "purple": "violet",
            "left": "leftward",
            "right": "rightward",
            "mat": "on the rug",
        },
    ),
}


def draw_wording(skill: str, color: str, subset: str, random: np.random.Generator) -> str:
    """An instruction in `subset`'s words. Colours and places are plain half the time."""
    words = _WORDS[check_choice("subset", subset, _WORDS)]

    def one_of(choices: str) -> str:
        return str(random.choice(choices.split("|")))

    def name_of(key: str) -> str:
        return one_of(words.names[key]) if random.random() < 0.5 else _PLAIN.get(key, key)

    thing = f"the {name_of(color)} {one_of(words.nouns)}"
    if skill == "lift":
        order = one_of(words.lifts).format(thing)
    else:
        order = f"{one_of(words.moves)} {thing} {name_of(skill)}"
    return f"{one_of(words.openings)} {order}".strip()


Encoder = Callable[[str], np.ndarray]

_NAMES = (*SKILLS, *COLORS)
_TEMPERATURE = 0.05


def _split_words(*sentences: str) -> list[str]:
    return sorted({word for sentence in sentences for word in re.findall(r"\w+", sentence)})


def bag_of_words(sentences: Sequence[str]) -> Encoder:
    """An encoder that tells which of the words of `sentences` a sentence has."""
    known = _split_words(*sentences)
    return lambda sentence: np.isin(known, _split_words(sentence)).astype(np.float32)


def word_likeness(encode: Encoder, sentences: Sequence[str]) -> Encoder:
    """An encoder that tells, for each word of `sentences`, how near a sentence's nearest one is.

    A sentence's own embedding averages its words, so an unknown verb blurs a known colour.
    """
    known = np.array([encode(word) for word in _split_words(*sentences)])
    mean = known.mean(0)

    def directions(rows: np.ndarray) -> np.ndarray:
        return (rows - mean) / np.linalg.norm(rows - mean, axis=1, keepdims=True)

    columns = directions(known).T
    return lambda text: (directions(np.array([*map(encode, _split_words(text))])) @ columns).max(0)


class Reader:
    """Fits ridge regression from the encodings of instructions to their skills and colours."""

    def __init__(self, encode: Encoder, examples: Sequence[tuple[str, Task]], ridge: float) -> None:
        rows = np.array([encode(sentence) for sentence, _ in examples], float)
        wanted = np.array([[name in task for name in _NAMES] for _, task in examples])
        self._encode, self._mean = encode, rows.mean(0)
        rows -= self._mean
        gram = rows.T @ rows + ridge * np.eye(rows.shape[1])
        self._weights = np.linalg.solve(gram, rows.T @ wanted)

    def __call__(self, sentence: str) -> np.ndarray:
        """Its belief in each skill, and then in each colour."""
        scores = (self._encode(sentence) - self._mean) @ self._weights
        odds = [np.exp((x - x.max()) / _TEMPERATURE) for x in np.split(scores, [len(SKILLS)])]
        return np.concatenate([x / x.sum() for x in odds], dtype=np.float32)

    def read(self, sentence: str, colors: Sequence[str]) -> Task:
        """The likeliest task, among those for the `colors` on the table."""
        belief = dict(zip(_NAMES, self(sentence), strict=True)).__getitem__
        return Task(max(SKILLS, key=belief), max(sorted(colors), key=belief))
