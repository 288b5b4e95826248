"""Episodes written by our own writer."""

from tensor2robot import data


def record(folder, *episodes, task="t", **options):
    with data.EpisodeWriter(folder, **options) as writer:
        for steps in episodes:
            writer.start_episode(task)
            for step in steps:
                writer.add_step(step)
            writer.end_episode()
    return folder
