import subprocess
import sys

SCRIPT = """
import sys
for name in ("tensorflow", "keras", "gin", "gymnasium", "PIL", "tqdm"):
    sys.modules[name] = None
from tensor2robot.policies import *
from tensor2robot.meta_learning.policies import *
print(RandomPolicy(action_space=([1], [1])).SelectAction(None), MAMLRegressionPolicy().report)
"""


def test_policies_need_only_numpy():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout == "[1.] {}\n", result.stderr
