"""Whole systems, one folder each, built on the library."""

# Each experiment's folder and summary. The folder holds `configs/<name>.gin`, and its package has
# `run_<name>(out, seed)`, which returns the metrics that its README lists. It does not make again
# what the folder `out` holds. Its `subset` is "test", or "validation" to tune settings.
EXPERIMENTS = {
    "pick_place": (
        "teaching",
        "record five camera demonstrations, teach, and put a block on a mat",
    ),
    "pose_env": ("pose_env", "a camera policy corrects its calibration from 4 demonstrations"),
    "sinusoid": ("sinusoid", "few-shot regression with MAML, Meta-SGD and a ridge head"),
    "omniglot": ("omniglot", "5-way 1-shot classification of handwritten characters"),
    "mil": ("vrgripper", "push the object that one demonstration showed, by meta-imitation"),
    "daml": ("vrgripper", "the same from video alone, with a learned inner loss"),
    "tec": ("vrgripper", "the same by task-embedded control"),
    "wtl": ("vrgripper", "watch a demonstration, try, and learn what it did not show"),
    "metaworld_few_shot": ("metaworld", "Meta-World: five demonstrations, beside fine-tuning"),
    "metaworld_ml1": ("metaworld", "Meta-World: find the hidden goal from one demonstration"),
    "metaworld_ml10": ("metaworld", "Meta-World: new task types from five demonstrations"),
    "metaworld_teach": ("metaworld", "Meta-World: five camera demonstrations, and no corpus"),
    "metaworld_corrections": ("metaworld", "Meta-World: corrections beside whole demonstrations"),
    "ogbench_teach": ("teaching", "a UR5e with joint targets, taught from five demonstrations"),
    "pusht": ("pusht", "Push-T from state: a flow head beside a squared-error one"),
    "pusht_image": ("pusht", "the same from pictures, with a frozen ResNet"),
    "franka": ("franka", "predict a real arm's next move in a new task, from three episodes"),
    "franka_teach": (
        "franka",
        "what teaching sees in a real arm's videos, and the faults it notices",
    ),
    "qtopt": ("qtopt", "grasp unseen objects from the camera, by Q-learning on a sparse reward"),
    "grasp2vec": ("grasp2vec", "recognise and find objects, learned from grasps with no labels"),
    "bcz": ("bcz", "follow instructions that combine a skill and an object"),
}

__all__ = ["EXPERIMENTS"]
