"""The picture of predictions before and after adapting."""

from pathlib import Path

import numpy as np

from tensor2robot.research.experiment import new_figure


def draw(
    demos: np.ndarray, truth: np.ndarray, before: np.ndarray, after: np.ndarray, out: Path
) -> None:
    """Shows the first test tasks: their demonstrations above, and the policy's answers below."""
    columns = min(3, len(truth))
    figure = new_figure(3.4 * columns, 3.9)
    axes = figure.subplots(2, columns, squeeze=False, height_ratios=[1, 2.8])
    for task, (strip, table) in enumerate(axes.T):
        strip.imshow(np.hstack(list(demos[task])), interpolation="nearest")
        strip.set_title(f"Unseen task {task + 1}: {len(demos[task])} demonstrations", fontsize=10)
        strip.set_axis_off()
        for start, end in zip(before[task], after[task], strict=True):
            table.plot(*np.transpose([start, end]), color="0.8", linewidth=1, zorder=0)
        table.scatter(*truth[task].T, 130, "gold", edgecolors="darkgoldenrod", label="target")
        table.scatter(*before[task].T, 30, "tab:red", marker="x", label="before adapting")
        table.scatter(*after[task].T, 18, "tab:blue", label="after adapting")
        table.set(xlim=(-1.2, 1.2), ylim=(-0.95, 0.95), aspect="equal", xlabel="x (m)")
        table.tick_params(labelsize=8, labelleft=task == 0)
    axes[1, 0].set_ylabel("y (m)")
    labelled = axes[1, 0].get_legend_handles_labels()
    figure.legend(*labelled, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out / "pose_env.png")
