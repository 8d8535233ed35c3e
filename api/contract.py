"""The test that every installed method must pass. It needs pytest.

from fedprompt.api.contract import test_method_keeps_the_contract
"""

from html import unescape
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image

from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.methods import registry
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.common.settings.rules import drop_unused
from fedprompt.server.monitoring.collector import RunsCollector
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.preparation import plan_new

_CLASSES = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
_STUDY = {"backbone.model": "tiny", "rounds": 2}
_PARTITION = {"partition.clients": 2, "partition.scheme": "iid"}


class _Interruption(api.Observer):
    def round_finished(self, record: dict[str, Any]) -> None:
        raise InterruptedError


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("name", registry.installed())
def test_method_keeps_the_contract(
    name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """Runs, resumes, audits, exports and reports the method, and tries all that it supports."""
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "home"))
    spec, policy = registry.method(name), tmp_path / "policy.toml"
    # Under a policy the sites keep audit logs. A private site's noised size can come out as 1.
    rules = 'feature_sums = "clear"\nmin_summed_images = 1\nmin_train_images = 1'
    policy.write_text(f"format = 1\n{rules}")
    settings = _STUDY | {"method": name, "data.path": _write_pictures(tmp_path / "data")}
    settings["partition.policy"] = policy
    run = _run(_plan(tmp_path / "run", settings))
    assert run.summary, "it finishes"
    assert not run.summary["refused_updates"], "its strategy accepts its learner's updates"
    assert not run.summary["missing"], "every site scores its model"

    resumed = _plan(tmp_path / "resumed", settings)
    with pytest.raises(InterruptedError):
        launch.in_this_process(resumed, _Interruption(), 1)
    whole, pieced = (ModelFile.read(r.path / "model.safetensors") for r in (run, _run(resumed)))
    np.testing.assert_equal(pieced.prompts, whole.prompts, "resuming changes nothing")

    (audited,) = api.audit(run.path / "sites/site-1").studies
    sent = audited.contents["exact sums of features"] + audited.messages["TrainReply"]
    assert sent == len(run.rounds), "all that left is in the audit log"

    images = tmp_path / "data/red"
    for site in (None, "site-1"):
        model = run.model(site)
        exported = api.load_model(model.export(tmp_path / f"{site}.safetensors"))
        assert list(exported.predict(images)) == list(model.predict(images)), "it can be exported"

    assert run.study.spec.title in unescape(run.report().read_text()), "it has a report"
    gauges = {metric.name for metric in RunsCollector(run.path, api.Observer()).collect()}
    own = {f"fedprompt_{name}_{measure}" for measure in run.study.spec.measures}
    assert own | {"fedprompt_rounds_planned"} <= gauges, "it has gauges"

    if spec.takes_measured_anchors:
        measured = {"anchors": "measured", "partition.policy": None}
        assert _run(_plan(tmp_path / "measured", settings | measured)).summary, "it finishes"

    if not spec.reference:
        three = {"partition.policy": None, "partition.clients": 3, "rounds": 1}
        three |= {f"{spec.section}.{key}": value for key, (value, _) in spec.under_masking.items()}
        plain, masked = (
            _run(_plan(tmp_path / f"masked-{on}", settings | three | {"secure_aggregation": on}))
            for on in (False, True)
        )
        expected = ModelFile.read(plain.path / "model.safetensors").prompts
        for key, value in ModelFile.read(masked.path / "model.safetensors").prompts.items():
            np.testing.assert_allclose(value, expected[key], 1e-5, 1e-5, err_msg="it can be masked")

    if spec.trains or spec.sums_features:
        private = _run(_plan(tmp_path / "private", settings | {"privacy.epsilon": 8}))
        assert private.summary and 0 < private.summary["epsilon"] <= 8, "it keeps to a budget"


def _plan(out: Path, settings: dict[str, Any]) -> RunFolder:
    study = resolve(drop_unused(given_values(None, _PARTITION | settings)))
    out.mkdir()
    plan_new(study, api.Observer()).write(RunFolder(out))
    return RunFolder(out)


def _run(folder: RunFolder) -> api.Run:
    launch.in_this_process(folder, api.Observer(), 1)
    return api.load_run(folder.path)


def _write_pictures(root: Path) -> Path:
    random = np.random.default_rng(0)
    for name, colour in _CLASSES.items():
        (root / name).mkdir(parents=True)
        for number in range(16):
            pixels = random.normal(colour, 20, (32, 32, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root
