"""Telling the user whether a taught task is likely to work, and what it looks at."""

import io

import numpy as np
from PIL import Image

from tensor2robot._internal.text import format_table
from tensor2robot.specs import motion
from tensor2robot.specs.description import slice_parts
from tensor2robot.teaching.fitting import LeftOut
from tensor2robot.teaching.lesson import Lesson, join

_TAUGHT, _BLIND = "taught", "no camera"
_MOMENTS, _SHOWN_SIDE = 6, 160


def describe_streams(lesson: Lesson) -> list[str]:
    """What was found, and what was chosen."""
    streams, description = lesson.streams, lesson.description
    steps = sum(demonstration.num_steps for demonstration in lesson.demonstrations)
    rate = f", at {description.fps:g} steps a second" if description.fps else ""
    lines = [f"Demonstrations: {len(lesson.demonstrations)}, with {steps:,} steps{rate}"]
    weights = {key: own.sum() for key, own in _weigh_columns(lesson).items()}
    for key in (*streams.cameras, *streams.state):
        if key in streams.cameras:
            what = "Camera {!r}, {}×{}".format(key, *description.cameras[key].size[::-1])
        else:
            what = f"State {key!r}, {lesson.inputs[key].shape[1]} numbers"
        lines.append(f"{what}: {weights[key] / (sum(weights.values()) or 1):.0%} of the weight")
    for key, parts in lesson.parts_by_key.items():
        lines.append(f"Action {key!r}, {motion.describe_parts(parts)}")
    if streams.left_out:
        lines.append(f"Not used: {', '.join(streams.left_out)}")
    form = ", with targets as changes from the present pose" if lesson.origin.any() else ""
    lines.append(f"It predicts {lesson.chunk} steps at a time{form}.")
    if any(part.control is None and part.kind != "binary" for part in lesson.parts):
        lines.append(
            "It does not know how to hold still, so when it is unsure it raises an error. Say what "
            "the actions are with --actions absolute or --actions relative."
        )
    return lines


def _weigh_columns(lesson: Lesson) -> dict[str, np.ndarray]:
    """How much of the distance between samples each of a stream's inputs makes."""
    return lesson.split(join(lesson.inputs).var(0) * np.square(lesson.kernel.scales).mean(0))


def assess(lesson: Lesson) -> list[str]:
    """A table of held-out errors beside baselines, and what follows from it."""
    if not lesson.can_leave_out:
        return ["One demonstration cannot be checked, and covers one layout. Record four more."]
    actual = lesson.actions[:, : lesson.chunk]
    errors = {
        name: np.abs(motion.align(predicted, actual, lesson.parts) - actual).mean(1)
        for name, predicted in _predict(lesson).items()
    }
    rows = [["", *errors]]
    for name, columns in _name_rows(lesson):
        means = [error[:, columns].mean() for error in errors.values()]
        rows.append([name, *(f"{mean:.3g}" if np.isfinite(mean) else "-" for mean in means)])
    title = "Mean error on a demonstration that is left out, in the action's own units:"
    return [title, format_table(rows, indent="  "), *_conclude(lesson, errors)]


def _predict(lesson: Lesson) -> dict[str, np.ndarray]:
    left_out = LeftOut(lesson.kernel, join(lesson.inputs), lesson.episodes)
    found = {_TAUGHT: lesson.predict_left_out(left_out, lesson.origin)}
    still, moving = np.full((2, *found[_TAUGHT].shape), np.nan)
    before, last = lesson.previous[:, :1], lesson.previous[:, 1:]
    steps = np.arange(1, lesson.chunk + 1)[:, None]
    line = last + steps * (last - motion.align(before, last, lesson.parts))
    for part, columns in slice_parts(lesson.parts):
        if part.control == "change":
            still[..., columns], moving[..., columns] = 0, last[..., columns]
        elif part.kind == "binary":
            still[..., columns] = moving[..., columns] = last[..., columns]
        elif part.control == "target":
            still[..., columns], moving[..., columns] = last[..., columns], line[..., columns]
    found |= {"holding still": still, "constant velocity": moving}
    if not lesson.encoders:
        return found
    state = {k: v for k, v in lesson.inputs.items() if k not in lesson.encoders}
    state = state or {"nothing": np.zeros((len(still), 1))}
    blind = LeftOut(lesson.fit_kernel(state), join(state), lesson.episodes)
    found[_BLIND] = lesson.predict_left_out(blind, lesson.origin)
    others = _pair_with_other_episodes(lesson.episodes)
    swapped = join({k: v[others] if k in lesson.encoders else v for k, v in lesson.inputs.items()})
    return found | {
        "another episode's pictures": lesson.predict_left_out(left_out, lesson.origin, swapped)
    }


def _pair_with_other_episodes(episodes: np.ndarray) -> np.ndarray:
    """For each sample, the one that is as far through the next demonstration."""
    rows = [np.flatnonzero(episodes == episode) for episode in np.unique(episodes)]
    pairs = zip(rows, [*rows[1:], rows[0]], strict=True)
    return np.concatenate(
        [other[np.arange(len(own)) * len(other) // len(own)] for own, other in pairs]
    )


def _name_rows(lesson: Lesson) -> list[tuple[str, slice]]:
    """One row for each column, since their units may differ."""
    names: list[str] = []
    for key, parts in lesson.parts_by_key.items():
        size = sum(part.size for part in parts)
        names += lesson.description.columns.get(key) or [f"{key}[{n}]" for n in range(size)]
    return [(name, slice(column, column + 1)) for column, name in enumerate(names)]


def _conclude(lesson: Lesson, errors: dict[str, np.ndarray]) -> list[str]:
    spread, lines = lesson.find_spread(lesson.origin), []
    taught = (errors[_TAUGHT] / spread).mean(1)
    if _BLIND in errors and (errors[_BLIND] / spread).mean() < 1.05 * taught.mean():
        lines.append(
            "The cameras do not help: the error is as low without them. Check that the objects are "
            "in view and differ in colour, and vary their places between demonstrations."
        )
    numbers = np.unique(lesson.episodes)
    each = np.array([taught[lesson.episodes == number].mean() for number in numbers])
    if len(each) >= 3 and each.max() > 2 * np.median(each):
        lines.append(
            f"{lesson.demonstrations[numbers[each.argmax()]].name} disagrees with the rest: its "
            f"error is {each.max() / np.median(each):.1f} times the usual one. If it went wrong, "
            "leave it out; if it is another case, record more like it."
        )
    changes = (lesson.actions - lesson.origin)[:, : lesson.chunk] / spread
    if taught.mean() > 0.7 * np.abs(changes - np.median(changes, 0)).mean():
        lines.append(
            "More demonstrations are needed: these predict one another little better than one "
            "fixed action does."
        )
    return lines or ["The demonstrations predict one another. Only a trial shows whether it works."]


def draw_attention(lesson: Lesson) -> bytes:
    """A PNG of one demonstration's frames, each above a copy that is bright where parts count."""
    own = np.flatnonzero(lesson.episodes == lesson.episodes[0])
    rows = own[np.linspace(0, len(own) - 1, _MOMENTS).astype(int)]
    columns, strips = _weigh_columns(lesson), []
    for key, encoder in lesson.encoders.items():
        frames = lesson.features[key][rows] * np.ones(3, np.float32) / 255
        weights = columns[key].reshape(-1, encoder.numbers_per_part).sum(1)
        shares = encoder.share_pixels(frames).reshape(len(frames), -1, len(weights))
        # A part's weight is spread over its pixels, so that a wide background stays dark.
        density = shares @ (weights / np.sqrt(shares.sum(1).mean(0) + 10))
        light = np.sqrt(density / (density.max() or 1)).reshape(*frames.shape[:3], 1)
        strips += [np.hstack(list(frames)), np.hstack(list(light * (0.3 + 0.7 * frames)))]
    picture = Image.fromarray(np.rint(255 * np.vstack(strips)).astype(np.uint8))
    size = _MOMENTS * _SHOWN_SIDE, len(strips) * _SHOWN_SIDE
    picture.resize(size, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
