"""What `t2r eval --data` does with its flags."""

import argparse
import logging
import os
from typing import Any

import gin

from tensor2robot._internal import fs
from tensor2robot.bin import rollout_stage
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.meta_learning.evaluation import FineTuningControl, evaluate_recorded_tasks
from tensor2robot.meta_learning.evaluation.motion_controls import ActionKinds
from tensor2robot.meta_learning.evaluation.plot import plot_report
from tensor2robot.meta_learning.evaluation.tables import describe_report
from tensor2robot.meta_learning.tasks import TaskDataset, TaskInputGenerator, load_task_split
from tensor2robot.predictors import load_predictor
from tensor2robot.rollouts.reports import write_report

_log = logging.getLogger("tensor2robot")


def score_recorded(args: argparse.Namespace) -> None:
    if not args.export:
        raise ConfigError("--data needs EXPORT, the model to score")
    predictor, split = load_predictor(args.export), _split(args)
    task_key = _trained_task_key() if args.task_key is None else args.task_key
    dataset = TaskDataset(args.data, task_key or None)
    options = {
        "tasks": _tasks(args, split, dataset.names),
        "num_demos": args.num_demos,
        "seed": args.seed,
        "label_key": args.label_key,
        "actions": args.actions and _action_kinds(args.actions),
        "fine_tuning": args.fine_tune and _control(args.fine_tune, split, predictor.global_step),
    }
    options = {key: value for key, value in options.items() if value is not None}
    report = evaluate_recorded_tasks(predictor, dataset, **options)
    print(describe_report(report))
    if report["num_demos"] and not report["fine_tuning"]:
        _log.info("For the fine-tuning control, add --fine_tune DIR and the run's --gin_configs.")
    if args.out:
        name = f"recorded_gs{predictor.global_step}"
        stem = os.path.join(fs.normalize(args.out), "reports", name)
        write_report(f"{stem}.json", report)
        fs.write_bytes(f"{stem}.png", plot_report(report))
        print(f"Wrote {stem}.json\nWrote {stem}.png")


def _action_kinds(words: list[str]) -> ActionKinds:
    """Reads `relative`, `relative,relative,absolute` or `arm=relative gripper=absolute`."""
    parts = [word.rpartition("=") for word in words]
    by_label = {key: [k.strip().lower() for k in kinds.split(",")] for key, _, kinds in parts}
    if len(by_label) < len(words) or ("" in by_label and len(words) > 1):
        raise ConfigError(f"--actions: expected one KIND, or LABEL=KIND for each, found {words}")
    return by_label.get("", by_label)


def _trained_task_key() -> str | None:
    is_bound = "task_key" in gin.get_bindings(TaskInputGenerator, resolve_references=False)
    return rollout_stage.bound("TaskInputGenerator.task_key") if is_bound else "task"


def _split(args: argparse.Namespace) -> dict[str, list[str]] | None:
    # An exporter's version is <model_dir>/export/<name>/<version>.
    path = fs.normalize(args.export)
    path = path if fs.is_remote(path) else os.path.abspath(path)
    folders = [path := os.path.dirname(path) for _ in range(3)]
    around = next((f for f in folders if fs.exists(os.path.join(f, "task_split.json"))), None)
    return load_task_split(folder) if (folder := args.model_dir or around) else None


def _tasks(args: argparse.Namespace, split: Any, names: list[str]) -> list[str] | None:
    if args.tasks:
        if seen := sorted(set(args.tasks) & set((split or {}).get("train", ()))):
            _log.warning("These tasks are not held out, since the run trained on them: %s", seen)
        return args.tasks
    if split is None:
        if args.subset:
            raise ConfigError("--subset needs --model_dir, the run that saved the split")
        _log.warning(
            "Scoring all %d tasks: with no --model_dir, nothing says which were held out.",
            len(names),
        )
        return None
    subset, known = args.subset or "test", {name for part in split.values() for name in part}
    if not args.subset and not known & set(names):
        return names  # Data that was recorded for the test alone.
    if not split[subset]:
        raise DataError(
            f"The run's split has no {subset} tasks. Pass another --subset, or name --tasks."
        )
    return split[subset]


def _control(model_dir: str, split: Any, steps: int) -> Any:
    if split is None:
        raise ConfigError("--fine_tune needs --model_dir, whose split says what to pre-train on")
    in_gin = gin.get_bindings(FineTuningControl, resolve_references=False)
    options: dict[str, Any] = {} if "pretrain_steps" in in_gin else {"pretrain_steps": steps}
    if "t2r_model" not in in_gin:
        trained = rollout_stage.bound("train_eval_model.t2r_model")
        if not hasattr(trained, "base_model"):
            raise ConfigError(
                "--fine_tune needs the base model: pass the run's --gin_configs, or bind "
                "FineTuningControl.t2r_model"
            )
        options["t2r_model"] = trained.base_model
        trained.base_model.create_optimizer_fn = trained.create_optimizer_fn
        trained.base_model.episode_window = trained.episode_window
    return FineTuningControl(model_dir=model_dir, split=split, **options)
