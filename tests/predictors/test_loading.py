import shutil

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.checkpoints import save_model
from tensor2robot.errors import ExportError, NonFiniteError
from tensor2robot.predictors import (
    CheckpointPredictor,
    EnsembleExportedSavedModelPredictor,
    ExportedSavedModelPredictor,
)
from tests.support.toys import Reach

OUT = "inference_output"
STATE = {"state": [1.0, 2.0, 3.0]}


def test_nothing_is_served_before_restore_or_after_close(plain, tmp_path):
    predictor = ExportedSavedModelPredictor(tmp_path / "later", timeout=0)
    assert (predictor.restore(), predictor.global_step, predictor.model_version) == (False, -1, -1)
    with pytest.raises(ExportError, match=r"Call restore\(\)"):
        predictor.predict(STATE)
    for step, path in enumerate(plain, 1):
        shutil.copytree(path, tmp_path / "later" / f"{step}0")
        assert predictor.restore()
        assert (predictor.global_step, predictor.model_version) == (step, step * 10)
    predictor.close()
    with pytest.raises(ExportError, match="is closed"):
        _ = predictor.manifest


def test_a_broken_newest_version_is_an_error_unless_following(plain, tmp_path, caplog):
    shutil.copytree(plain[0], tmp_path / "1")
    shutil.copytree(plain[1], tmp_path / "2", ignore=shutil.ignore_patterns("variables.data*"))
    with pytest.raises(ExportError, match="2 does not load"):
        t2r.load_predictor(tmp_path)
    with t2r.load_predictor(tmp_path, follow=True, poll_secs=60) as predictor:
        assert (predictor.model_version, predictor.restore()) == (1, False)
        assert caplog.text.count("Skipping") == 1
        shutil.copytree(plain[1], tmp_path / "2", dirs_exist_ok=True)  # A slow copy ends.
        assert (predictor.restore(), predictor.model_version) == (True, 2)


def test_a_checkpoint_is_served_as_its_export_would_be(tmp_path):
    model = Reach()
    predictor = CheckpointPredictor(Reach(), tmp_path, timeout=0)
    predictor.init_randomly()
    assert (predictor.global_step, predictor.predict(STATE)[OUT].shape) == (0, (2,))
    save_model(model, tmp_path, 3)
    assert predictor.restore()
    expected = model.predict_fn({"state": np.float32([STATE["state"]])})[OUT][0]
    for served in (predictor, t2r.load_predictor(tmp_path, Reach())):
        assert (served.model_version, list(served.get_label_specification())) == (3, ["action"])
        np.testing.assert_allclose(served.predict(STATE)[OUT], expected, atol=1e-6)
    with pytest.raises(ExportError, match="checkpoints, which need their model"):
        t2r.load_predictor(tmp_path)


def test_a_wrong_path_says_where_the_exports_are(plain, tmp_path):
    with pytest.raises(ExportError, match="no such path"):
        t2r.load_predictor(tmp_path / "typo")
    shutil.copytree(plain[0], tmp_path / "export" / "best" / "1")
    with pytest.raises(ExportError, match=r"There are exports in: \S+export/best"):
        t2r.load_predictor(tmp_path)


def test_a_non_finite_output_is_never_returned(anil):
    with pytest.raises(NonFiniteError, match="Output 'inference_output'"):
        for signs in np.ndindex(2, 2, 2):
            t2r.load_predictor(anil.paths[0]).adapt().predict(
                {"state": (np.array(signs) * 2 - 1) * 3.4e38}
            )


def test_an_ensemble_returns_its_members_mean(plain, anil, task):
    each = [t2r.load_predictor(path).predict(STATE)[OUT] for path in plain]
    ensemble = t2r.load_predictor(",".join(plain))
    np.testing.assert_allclose(ensemble.predict(STATE)[OUT], np.mean(each, 0), atol=1e-6)

    sampled = EnsembleExportedSavedModelPredictor(ensemble.members, ensemble_size=1, seed=0)
    seen = set()
    for _ in range(10):
        sampled.resample_ensemble()
        seen.add(tuple(sampled.predict(STATE)[OUT]))
    assert seen == set(map(tuple, each))

    def adapted(path):
        return t2r.load_predictor(path).adapt(task.features, task.labels).predict(STATE)[OUT]

    np.testing.assert_allclose(adapted(anil.paths), np.mean([*map(adapted, anil.paths)], 0), 1e-6)


def test_an_ensemble_refuses_members_with_other_inputs(plain, maml):
    with pytest.raises(ExportError, match="has other inputs"):
        EnsembleExportedSavedModelPredictor([t2r.load_predictor(plain[0]), maml.predictor])
