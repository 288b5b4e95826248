"""Many ways to ask for a task. No two subsets share a verb, a noun or a way of asking."""

from typing import NamedTuple

import numpy as np

from tensor2robot.errors import check_choice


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
