"""Score a policy in an environment, or an export on recorded tasks."""

import argparse
import logging
import os
from typing import Any

from tensor2robot._internal import fs
from tensor2robot.bin import rollout_stage
from tensor2robot.errors import ConfigError, DataError

_DATA_FLAGS = ("task_key", "tasks", "subset", "model_dir", "fine_tune", "actions", "label_key")

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", help="the folder that gets the report, and its GIF or plot")
    rollout_stage.add_arguments(parser)
    group = parser.add_argument_group("on recorded tasks, with no environment")
    group.add_argument("--data", help="episodes or records, of one task or several")
    group.add_argument(
        "--task_key", help="the record key that names the task (default: task); '' for each file"
    )
    group.add_argument(
        "--model_dir", help="the run whose split says what is held out (default: around EXPORT)"
    )
    group.add_argument(
        "--subset",
        choices=("test", "validation", "train", "all"),
        help="which of the split's tasks (default: test), or all that --data has",
    )
    group.add_argument("--tasks", nargs="+", metavar="NAME", help="in place of the split's")
    group.add_argument(
        "--actions",
        nargs="+",
        metavar="[LABEL=]KIND",
        help="absolute (a target, such as a pose) or relative (a change or a velocity), for the "
        "baselines that stay still and keep their velocity (default: show both)",
    )
    group.add_argument(
        "--label_key", nargs="+", metavar="LABEL", help="the labels to score (default: all)"
    )
    group.add_argument(
        "--fine_tune",
        metavar="DIR",
        help="add the fine-tuning baseline: pre-train the base model of --gin_configs in DIR",
    )


def run(args: argparse.Namespace) -> None:
    for flag in _DATA_FLAGS:
        if getattr(args, flag) is not None and not args.data:
            raise ConfigError(f"--{flag} needs --data")
    for flag in rollout_stage.ENV_FLAGS:
        if getattr(args, flag) is not None and args.data:
            raise ConfigError(f"--{flag} cannot go with --data")
    rollout_stage.read_config(args)
    if args.data:
        _score_recorded_tasks(args)
    else:
        rollout_stage.run_stage(args, "eval")


def _score_recorded_tasks(args: argparse.Namespace) -> None:
    from tensor2robot.meta_learning import TaskDataset, evaluate_recorded_tasks, load_task_split
    from tensor2robot.meta_learning.evaluation.one_task import NewEpisodes
    from tensor2robot.meta_learning.evaluation.report import describe_report, plot_report
    from tensor2robot.predictors import load_predictor
    from tensor2robot.rollouts.reports import write_report
    from tensor2robot.teaching.streams import find_picture_size, open_demonstrations

    if not args.export:
        raise ConfigError("--data needs EXPORT, the model to score")
    predictor = load_predictor(args.export)
    model_dir = args.model_dir or _find_run(args.export, predictor.global_step)
    split = load_task_split(model_dir) if model_dir else None
    is_one_task = predictor.manifest.adapted_on is not None
    is_checked = bool(predictor.demonstrations) and not args.subset and len(args.tasks or ()) < 2
    if is_checked:
        with open_demonstrations(args.data, find_picture_size(predictor.manifest)) as episodes:
            dataset: Any = NewEpisodes(predictor, episodes, args.tasks[0] if args.tasks else None)
    elif is_one_task and not args.tasks and args.subset != "all":
        raise ConfigError(
            f"{args.export} is one task's policy, and no split says which episodes taught it. Give "
            "--data other episodes than those, and name their --tasks, or pass --subset all."
        )
    else:
        dataset = TaskDataset(args.data, _choose_task_key(args.task_key))
    tasks = dataset.names if is_checked else _choose_tasks(args, split, dataset.names)
    options = {"num_demos": args.num_demos, "seed": args.seed, "label_key": args.label_key}
    if args.actions:
        options["actions"] = _parse_action_kinds(args.actions)
    if args.fine_tune:
        options["fine_tuning"] = _create_fine_tuning(args.fine_tune, split, predictor.global_step)
    options = {key: value for key, value in options.items() if value is not None}
    report = evaluate_recorded_tasks(
        predictor, dataset, tasks, split=None if is_one_task else split, **options
    )
    report["model_dir"], report["held_out_episodes"] = model_dir, is_checked
    report["chosen_by"] = "--tasks" if args.tasks else f"--subset {args.subset or 'test'}"
    print(describe_report(report))
    if report["num_demos"] and not report["fine_tuning"]:
        _log.info("For the fine-tuning baseline, add --fine_tune DIR and the run's --gin_configs.")
    if args.out:
        name = f"recorded_gs{predictor.global_step}"
        stem = os.path.join(fs.normalize(args.out), "reports", name)
        write_report(f"{stem}.json", report)
        fs.write_bytes(f"{stem}.png", plot_report(report))
        print(f"Wrote {stem}.json\nWrote {stem}.png")


def _find_run(export: str, step: int) -> str | None:
    """The folder of the run that made an export, if the export lies in it and it has a split."""
    from tensor2robot.checkpoints import list_checkpoints

    path = fs.normalize(export)
    if not fs.is_remote(path):
        path = os.path.realpath(path)
    for _ in range(3):  # An exporter writes <model_dir>/export/<name>/<version>.
        path, child = os.path.split(path)
        steps = [checkpoint.step for checkpoint in list_checkpoints(path)]
        has_split = fs.exists(os.path.join(path, "task_split.json"))
        # The nearest run decides, since one with no split may lie inside another's folder.
        if steps or has_split:
            is_its_own = child == "export" or step in steps
            return path if is_its_own and has_split else None
    return None


def _choose_task_key(typed: str | None) -> str | None:
    import gin

    from tensor2robot.meta_learning import TaskInputGenerator

    if typed is not None:
        return typed or None
    if "task_key" in gin.get_bindings(TaskInputGenerator, resolve_references=False):
        return rollout_stage.bound("TaskInputGenerator.task_key")
    return "task"


def _choose_tasks(
    args: argparse.Namespace, split: dict[str, list[str]] | None, names: list[str]
) -> list[str]:
    """The tasks to score. Training tasks are among them only if `--subset train` asks for that."""
    subset, to_name = args.subset or "test", "name the --tasks, or pass --subset all"
    if args.tasks:
        tasks = args.tasks
    elif subset == "all":
        tasks = names
    elif split is None:
        raise ConfigError(
            f"Nothing says which tasks trained {args.export}. Pass --model_dir, the run that saved "
            f"its split. If you know that the tasks are held out, {to_name}."
        )
    elif not any(set(members) & set(names) for members in split.values()):
        raise DataError(
            f"{args.data}: expected the tasks of the run's split, found only others, such as "
            f"{names[0]!r}. If they are the same tasks under other names, pass the run's "
            f"--task_key. If they are new, {to_name}."
        )
    elif not split[subset]:
        raise DataError(
            f"The run's split has no {subset} tasks. Pass another --subset, or name --tasks."
        )
    else:
        tasks = split[subset]
    if split and subset != "train" and (seen := sorted(set(tasks) & set(split["train"]))):
        raise ConfigError(
            f"Expected held-out tasks, but the run trained on {len(seen)} of these, such as "
            f"{seen[0]!r}. Leave those out, or add --subset train to score them as training tasks."
        )
    return tasks


def _parse_action_kinds(words: list[str]) -> Any:
    """Reads `relative`, `relative,relative,absolute` or `arm=relative gripper=absolute`."""
    parts = [word.rpartition("=") for word in words]
    by_label = {key: [k.strip().lower() for k in kinds.split(",")] for key, _, kinds in parts}
    if len(by_label) < len(words) or ("" in by_label and len(words) > 1):
        raise ConfigError(f"--actions: expected one KIND, or LABEL=KIND for each, found {words}")
    return by_label.get("", by_label)


def _create_fine_tuning(model_dir: str, split: Any, steps: int) -> Any:
    import gin

    from tensor2robot.meta_learning import FineTuningControl

    if split is None:
        raise ConfigError("--fine_tune needs --model_dir, whose split says what to pre-train on")
    in_gin = gin.get_bindings(FineTuningControl, resolve_references=False)
    options: dict[str, Any] = {}
    if "pretrain_steps" not in in_gin:
        options["pretrain_steps"] = steps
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
