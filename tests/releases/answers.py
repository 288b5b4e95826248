"""The questions that a release's files are asked: once by that release, then by each later one."""

import copy

import gin
import numpy as np

import tensor2robot as t2r

_RANDOM = np.random.RandomState(0)  # Unlike Generator, its stream is frozen.
STATES, QUERIES = (_RANDOM.uniform(-1, 3, (n, 3)).astype("float32") for n in (6, 2))
ACTIONS = _RANDOM.uniform(-2, 2, (6, 2)).astype("float32")
PICTURE = _RANDOM.randint(0, 256, (16, 16, 3)).astype("uint8")
TASK = {
    "condition/features/state": STATES[None],
    "condition/labels/action": ACTIONS[None],
    "inference/features/state": QUERIES[None],
}


def _lists(arrays):
    return {key: np.asarray(value).tolist() for key, value in arrays.items()}


def of_episodes(path):
    """Each episode's task, its numbers, and the mean of each of its pictures."""
    found = {}
    for number, episode in enumerate(t2r.read_episodes(path)):
        for key, value in episode.items():
            value = np.asarray(value)
            if value.dtype.kind in "OSU":
                value = np.char.decode(value.astype("S")) if value.dtype.kind != "U" else value
            found[f"{number}/{key}"] = value.mean((1, 2, 3)) if value.ndim == 4 else value
    return _lists(found)


def of_records(path):
    return _lists(next(t2r.read_dataset(path, batch_size=100).as_numpy_iterator()))


def of_policy(predictor):
    return _lists(predictor.predict({"state": QUERIES}))


def of_task(path):
    """What a saved task predicts, and all that it keeps of its demonstrations."""
    task = t2r.load_predictor(path)
    found = {"action": of_policy(task)["action"]}
    for number, kept in enumerate(task.demonstrations):
        found |= {f"{number}/{key}": value for key, value in _lists(kept.arrays).items()}
        found[f"{number}/source"] = [kept.name, kept.task]
    return found


def of_camera_policy(path):
    history = {"camera": np.stack([PICTURE, PICTURE[::-1]]), "joints": QUERIES}
    return _lists(t2r.load_predictor(path).predict(history))


def of_export(path):
    """What an export that adapts says before and after it has seen the demonstrations."""
    predictor = t2r.load_predictor(path)
    task = predictor.adapt({"state": STATES}, {"action": ACTIONS})
    return {
        "step": predictor.global_step,
        "unadapted": of_policy(predictor.adapt())["action"],
        "adapted": of_policy(task)["action"],
        **{f"report/{key}": value for key, value in _lists(task.report).items()},
    }


def model_of(config):
    gin.clear_config()
    t2r.parse_gin_config(config)
    return copy.deepcopy(gin.query_parameter("train_eval_model.t2r_model"))


def of_checkpoint(run):
    """The weights of the model that a run's operative config describes, and what they predict."""
    model = model_of(f"{run}/operative_config-0.gin")
    t2r.restore_model(model, run)
    outputs = model.predict_fn(TASK)
    return _lists({"inference_output": outputs["inference_output"], **model.named_variables})


def after_resuming(run):
    """The same, four steps on. Only the optimizer's state and the right batches lead there."""
    gin.clear_config()
    t2r.parse_gin_config(f"{run}/operative_config-0.gin", "train_eval_model.max_train_steps = 8")
    return {"step": t2r.train_eval_model().step, **of_checkpoint(run)}
