"""Neither engine knows about learners."""

import numpy as np
import pytest

from tensor2robot import meta_learning as meta
from tensor2robot.models import create_adam_optimizer
from tests.support.jobs import train
from tests.support.toys import Reach, mlp

pytestmark = pytest.mark.both_engines


def task(rng, count):
    """Only the first input matters, so an embedding gains by ignoring the two noisy ones."""
    states = rng.normal(size=(count, 3)) * [1, 3, 3]
    return {"state": states}, {"action": np.tanh(states[:, :1]) * rng.normal(size=2)}


@pytest.mark.parametrize("learner", [meta.KernelLearner, meta.NearestNeighborLearner])
def test_a_learner_trains_resumes_and_scores_better(tmp_path, engine, learner):
    def loss_after(steps):
        tasks = meta.FunctionTaskInputGenerator(task, 12, 12, batch_size=8, num_eval_batches=2)
        model = meta.TaskModel(
            Reach(mlp), learner(), create_optimizer_fn=create_adam_optimizer(0.03)
        )
        result = train(model, tmp_path, steps, tasks, evaluation=tasks, engine=engine)
        return result.metrics["eval"]["loss"]

    untrained = loss_after(0)
    assert loss_after(60) < 0.7 * untrained
