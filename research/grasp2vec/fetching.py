"""The paper's use of the embeddings: lifting the object that a picture shows."""

from collections.abc import Callable, Sequence

import numpy as np

from tensor2robot.research.grasp2vec.grasps import Grasp, grasp_at, overhead, scattered
from tensor2robot.research.grasp2vec.scoring import Embedded, peak_of
from tensor2robot.research.simulation.things import HEIGHT

_REACH = 0.045  # No object is much longer than twice this.


def fetched(
    embed: Callable[[Sequence[Grasp]], Embedded], grasps: Sequence[Grasp], seed: int
) -> list[bool]:
    """Whether a grasp at the heat map's peak lifts each held object again, in a new layout.

    The fingers close across the blob at the peak. Only the picture decides where and how.
    """
    camera, results = overhead(len(grasps[0].mask)), []
    places = camera.on_plane(HEIGHT) @ [1, 1j]
    for number, grasp in enumerate(grasps):
        scene = scattered(grasp.things, np.random.default_rng([seed, number]))
        picture = scene.render(camera)
        images = grasp.images | {"pregrasp_image": picture, "postgrasp_image": picture}
        middle = places[peak_of(embed([grasp._replace(images=images)]).heatmaps[0])]
        occupied = places[np.abs(picture - np.median(picture, (0, 1))).max(-1) > 30]
        for _ in range(3):
            gaps = np.abs(occupied - middle)
            blob = occupied[gaps <= max(_REACH, gaps.min())]
            middle = blob.mean()
        yaw = np.angle(np.square(blob - middle).sum()) / 2
        results.append(grasp_at(scene, middle.real, middle.imag, yaw) == grasp.held)
    return results
