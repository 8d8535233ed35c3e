import json

import pytest

from fedprompt import api
from fedprompt.common.errors import InputError
from fedprompt.simulation.comparison.design import Design


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"methods": "capt,hybird"}, "Did you mean 'hybrid'"),
        ({"methods": "capt,CAPT"}, "names capt twice"),
        ({"methods": " , "}, "names none"),
        ({"methods": "capt-wide"}, "no settings of its own"),
        ({"seeds": 0}, "--seeds takes"),
        ({"methods": "capt", "settings": {"vpt:rounds": 2}}, "which is not compared"),
        ({"methods": "capt", "settings": {"capt:partition.alpha": 2}}, "the same for all"),
        ({"methods": "capt", "settings": {"capt:rounds": -1}}, "Bad setting rounds"),
        ({"methods": "capt"}, "No data was given"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        api.compare(out=tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_in_use_or_damaged_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds no comparison"):
        api.compare(out=tmp_path)
    for content, message in (({"format": 1}, "damaged"), ({"format": 3}, "Upgrade")):
        (tmp_path / "comparison.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            api.compare(out=tmp_path)


def test_the_more_particular_setting_wins(tmp_path):
    (tmp_path / "study.toml").write_text(
        "rounds = 1\n[only.capt]\nrounds = 2\ntraining.epochs = 2\n[only.capt-long]\nrounds = 3"
    )

    def rounds(settings):
        design = Design().amended(
            tmp_path / "study.toml", ["vpt", "capt", "capt-long"], 1, settings
        )
        assert design.values("capt-long")["training.epochs"] == 2
        return [design.values(name)["rounds"] for name in design.names]

    assert rounds({}) == [1, 2, 3]
    assert rounds({"rounds": 4, "capt-long:rounds": 5}) == [4, 4, 5]


def test_a_later_flag_wins_and_local_follows_hybrid():
    first = Design().amended(None, ["hybrid", "local"], 1, {"hybrid:rounds": 2})
    assert first.values("local")["rounds"] == 2
    assert first.amended(None, None, None, {"rounds": 9}).values("hybrid")["rounds"] == 9


def test_each_method_gets_the_shared_settings_that_it_can_honour():
    shared = {"rounds": 7, "robust.average": "median"}
    design = Design().amended(None, ["vpt", "oneshot"], 1, shared)
    assert design.values("vpt") == shared | {"method": "vpt"}
    assert design.values("oneshot") == {"method": "oneshot"}
    with pytest.raises(InputError, match="oneshot cannot use rounds = 2"):
        design.amended(None, None, None, {"oneshot:rounds": 2})


def test_a_stored_comparison_may_hold_what_is_now_refused(tmp_path):
    stored = {"format": 1, "names": ["oneshot"], "seeds": 1, "defaults": 2}
    stored |= {"shared": {"privacy.clipping": "whole"}, "only": {"oneshot": {"rounds": 2}}}
    (tmp_path / "comparison.json").write_text(json.dumps(stored))
    design = Design.read(tmp_path).amended(None, None, 2, {})
    assert design.values("oneshot") == {"method": "oneshot", "backbone.model": "ViT-B-16:openai"}
