import json

import numpy as np
import pytest

from fedprompt import api
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.simulation.preparation import plan_resumed
from pictures import CLASSES
from studies import METHODS, Federation

HALVED = {"partition": {"novel_classes": "half", "scheme": "disjoint"}, "partition.clients": 2}


@pytest.mark.parametrize("method", [*METHODS, "zeroshot", "local", "probe"])
def test_the_scores_are_those_that_predict_gives(tmp_path, pictures, method):
    federation = Federation(tmp_path / "run", pictures, method, HALVED).run()
    run, sites = api.load_run(tmp_path / "run"), federation.plan.sites
    assert run.study.classes == CLASSES[:2]
    held = {sample.label for parts in sites.values() for part in parts.values() for sample in part}
    assert held == set(CLASSES[:2])
    scores, base = run.summary["base_to_novel"]["test"], [pictures / "test" / c for c in held]
    assert scores["novel_images"] == 20
    assert scores["global"]["base"] == pytest.approx(run.summary["accuracy"])
    own = scores["personal"]
    local = [entry["personal"]["accuracy"] for entry in run.summary["sites"].values()]
    right = [p.label == p.path.split("/")[-2] for s in sites for p in run.predict(base, site=s)]
    assert (own["local"], own["base"]) == pytest.approx((np.mean(local), np.mean(right)))
    assert own["hm"] == pytest.approx(2 * own["base"] * own["novel"] / (own["base"] + own["novel"]))
    assert own["cm"] == pytest.approx((own["local"] + own["hm"]) / 2)


def test_novel_classes_are_told_apart_among_themselves(tmp_path, pictures):
    halved = Federation(tmp_path / "a", pictures, "zeroshot", HALVED).run().folder.summary()
    only = {"classes": CLASSES[2:], "data.unknown_labels": "skip", "partition.clients": 2}
    plain = Federation(tmp_path / "b", pictures, "zeroshot", only).run().folder.summary()
    assert halved["base_to_novel"]["test"]["global"]["novel"] == plain["accuracy"]


def test_a_run_killed_before_these_scores_resumes_with_its_own_settings(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "promptfl", HALVED).run()
    folder, summary = federation.folder, json.loads((tmp_path / "run/summary.json").read_text())
    expected = summary.pop("base_to_novel")
    (tmp_path / "run/summary.json").write_text(json.dumps(summary))
    half, named = {"partition.novel_classes": "half"}, {"partition.novel_classes": CLASSES[2:]}
    for values in ({}, half, named, half | {"classes": CLASSES}, named | {"classes": CLASSES[:2]}):
        assert not folder.is_finished(plan_resumed(folder, values, Observer()).info.study)
    with pytest.raises(InputError, match="Cannot resume"):
        plan_resumed(folder, {"partition.novel_classes": CLASSES[:2]}, Observer())
    assert federation.run().folder.summary()["base_to_novel"] == expected
    assert "Classes that no site trained on" in api.load_run(folder.path).report().read_text()


@pytest.mark.parametrize(
    ("novel", "message"), [(["gren", "blue"], "Did you mean 'green'"), (["blue"], "needs two")]
)
@pytest.mark.parametrize("classes", [(), CLASSES])
def test_a_bad_choice_of_novel_classes_is_named(tmp_path, pictures, classes, novel, message):
    settings = {"classes": classes, "partition.novel_classes": novel}
    with pytest.raises(InputError, match=message):
        Federation(tmp_path / "run", pictures, "vpt", settings)


@pytest.mark.parametrize("classes", [(), CLASSES, ("amber", "red_wine")])
def test_novel_classes_may_or_may_not_be_among_the_classes(tmp_path, pictures, classes):
    settings = {"classes": classes, "partition.novel_classes": ["Blue", "green"]}
    study = Federation(tmp_path / "run", pictures, "fedmap", settings).plan.info.study
    assert [name.lower() for name in study.all_classes] == ["amber", "red_wine", "blue", "green"]
