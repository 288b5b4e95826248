import numpy as np
import pytest

import tensor2robot as t2r
from tests.docs import code_blocks


@pytest.mark.slow
def test_the_pages_example_saves_a_task_that_can_be_taught_further(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(*code_blocks("exports.md", "python"), scope)
    saved = t2r.load_predictor("reach.tflite")
    found = saved.predict({"state": [0.1, 0.2, 0.3]})["action"]
    np.testing.assert_allclose(found, scope["action"], atol=1e-4)
    assert [shown.num_steps for shown in saved.drop(0).demonstrations] == [4]
