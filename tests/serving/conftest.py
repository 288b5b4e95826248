import contextlib
import types

import numpy as np
import pytest

import tensor2robot as t2r


@pytest.fixture
def serve():
    """Starts servers on loopback, and closes them after the test."""
    pytest.importorskip("websockets")
    from tensor2robot.serving import PolicyServer

    with contextlib.ExitStack() as stack:

        def start(predictor, port=0, **options):
            return stack.enter_context(PolicyServer(predictor, port=port, **options))

        yield start


@pytest.fixture(scope="package")
def kernel(tmp_path_factory):
    """Two versions of a model that adapts, as LiteRT files, and episodes of two tasks."""
    pytest.importorskip("websockets")
    from tensor2robot.meta_learning import KernelLearner, TaskModel

    base = t2r.GeneralRegressionModel(
        feature_spec={"state": {"shape": [2]}},
        label_spec={"action": {"shape": [3, 2]}},
        episode_window=t2r.EpisodeWindow(chunk=3),
        hidden_sizes=[8],
    )
    model, folder = TaskModel(base, learner=KernelLearner(4)), tmp_path_factory.mktemp("kernel")
    first = t2r.export_model(model, None, folder / "1.tflite", global_step=1)
    model.named_variables["kernel/log_ridge"].assign(1.0)
    second = t2r.export_model(model, None, folder / "2.tflite", global_step=2)
    states = np.random.default_rng(0).normal(size=(3, 40, 2)).astype(np.float32)
    left, right = ([{"state": s, "action": s + sign} for s in states] for sign in (-1, 1))
    return types.SimpleNamespace(
        first=first, second=second, left=left, right=right, query={"state": states[0, 0] + 0.1}
    )
