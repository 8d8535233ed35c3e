import shutil

import pytest

from fedprompt import api
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.observer import Observer
from fedprompt.simulation.preparation import plan_resumed
from pictures import CLASSES, write_class_folders
from studies import Federation


def simulate(out, data, **settings):
    return api.simulate(out=out, settings={"data.path": data, "backbone.model": "tiny"} | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.path": None}, "No data was given"),
        ({"data.path": "/no/such/data"}, "does not exist"),
        ({"backbone.model": "tinny"}, "Unknown backbone"),
        ({"backbone.image_size": 30}, "not a multiple of 8"),
        ({"backbone.fingerprint": "abc"}, "weights or preprocessing differ"),
        ({"partition.clients": 500}, "more clients than images"),
        ({"min_sites": 9}, "there are 8 clients"),
        ({"fedmap.visual_depth": 3}, "has 2 layers"),
        ({"fedmap.visual_depth": 2, "backbone.prompt_mode": "pooled"}, "only 1 of"),
        ({"fedmap.codebook": "/no/such/codebook"}, "Cannot read the codebook"),
        ({"method": "promptfl", "promptfl.text_tokens": 80}, "no room for a class name"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, pictures, settings, message):
    with pytest.raises(api.InputError, match=message):
        simulate(tmp_path / "run", pictures, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("classes", "message"),
    [([], "No images"), (["alone"], "only one class, 'alone'"), (["a", "1 " * 90], "name '1 1 1")],
)
def test_bad_data_is_refused(tmp_path, classes, message):
    (tmp_path / "data").mkdir()
    write_class_folders(tmp_path / "data", 20, colours=dict.fromkeys(classes, (1, 2, 3)))
    with pytest.raises(api.InputError, match=message):
        simulate(tmp_path / "run", tmp_path / "data")


def test_a_class_folder_may_end_in_a_space(tmp_path):
    data = write_class_folders(tmp_path / "data", 20, colours={"a ": (9, 9, 9), "b": (99, 9, 9)})
    summary = Federation(tmp_path / "run", data, "vpt", {"classes": ()}).run().folder.summary()
    assert list(summary["per_class"]) == ["a", "b"]


def test_nothing_is_overwritten(tmp_path, pictures):
    folder = Federation(tmp_path / "run", pictures, "fedmap").folder
    with pytest.raises(api.InputError, match="already holds a run"):
        simulate(folder.path, pictures)
    with pytest.raises(api.InputError, match="is not empty"):
        api.simulate(out=pictures, resume=True)
    with folder.locked(), pytest.raises(api.InputError, match="Another process"):
        api.simulate(out=folder.path, resume=True)


def test_a_run_says_when_templates_stand_in_for_a_codebook(tmp_path, pictures):
    summary = Federation(tmp_path / "run", pictures, "fedmap", {"rounds": 1}).run().folder.summary()
    assert "templates on the class names" in summary["notes"][0]


def test_only_the_same_study_is_resumed(tmp_path, pictures):
    data = shutil.copytree(pictures, tmp_path / "data")
    folder = Federation(tmp_path / "run", data, "capt").run().folder
    allowed = {"rounds": 9, "compute.workers": 1, "data.path": str(pictures), "method": "CAPT"}
    assert plan_resumed(folder, allowed, Observer()).info.study.rounds == 9
    for values, message in [({"seed": 5}, "seed = 0, not 5"), ({"rounds": 2}, "to 4 or more")]:
        with pytest.raises(api.InputError, match=message):
            plan_resumed(folder, values, Observer())
    shutil.copy(data / "train/blue/4.png", data / "train/blue/3.png")
    with pytest.raises(api.InputError, match="the same names hold other images"):
        plan_resumed(folder, {}, Observer())
    (data / "train/blue/3.png").unlink()
    with pytest.raises(api.InputError, match=r"train/blue/3\.png .* is gone"):
        plan_resumed(folder, {}, Observer())


@pytest.mark.parametrize(
    ("method", "key"),
    [("fedmap", "fedmap.codebook"), ("hybrid", "hybrid.codebook"), ("local", "fedmap.codebook")],
)
def test_a_codebook_may_move_but_neither_change_nor_go(tmp_path, pictures, method, key):
    def codebook(name, word):
        texts = {each: (f"{word} {each}", f"{each} {word}") for each in CLASSES}
        Codebook(descriptions=texts, source="a test").write(tmp_path / name)
        return str(tmp_path / name)

    settings = {"rounds": 1, key: codebook("first.toml", "round")}
    folder = Federation(tmp_path / "run", pictures, method, settings).run().folder
    (tmp_path / "first.toml").unlink()
    assert plan_resumed(folder, {}, Observer()).info.study == folder.info().study
    moved = codebook("moved.toml", "round")
    assert plan_resumed(folder, {key: moved}, Observer()).info.study.codebook == moved
    for other in (codebook("other.toml", "square"), None):
        with pytest.raises(api.InputError, match="another codebook"):
            plan_resumed(folder, {key: other}, Observer())


@pytest.mark.parametrize("lost", ["checkpoint.safetensors", "rounds.jsonl", "sites/site-1"])
def test_a_folder_that_lacks_a_part_is_not_resumed(tmp_path, pictures, lost):
    folder = Federation(tmp_path / "run", pictures, "promptfl").run().folder
    (folder.path / lost).rename(tmp_path / "elsewhere")
    with pytest.raises(api.InputError, match=f"{lost} is missing"):
        plan_resumed(folder, {"rounds": 5}, Observer())


def test_a_run_cannot_be_cut_short_before_capts_last_merge(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "capt", {"capt.period": 5})

    class Interrupt(Observer):
        def round_finished(self, record):
            raise api.RunError

    with pytest.raises(api.RunError):
        federation.run(Interrupt())
    with pytest.raises(api.InputError, match="to 2 or more"):
        plan_resumed(federation.folder, {"rounds": 1}, Observer())


@pytest.mark.parametrize(("shots", "is_noted"), [(4, False), (99, True)])
def test_more_shots_than_there_are_get_a_note(tmp_path, pictures, shots, is_noted):
    settings = {"partition.shots": shots, "partition.scheme": "disjoint"}
    notes = Federation(tmp_path / "run", pictures, "vpt", settings).plan.info.notes
    assert any(f"partition.shots asks for {shots}" in note for note in notes) == is_noted


def test_a_protocol_may_split_anew_and_keep_a_share_of_each_site(tmp_path, pictures):
    def sizes(name, settings):
        settings |= {"partition.scheme": "iid", "data.test_share": 0.5}
        sites = Federation(tmp_path / name, pictures, "vpt", settings).plan.sites.values()
        return [len(site["test"]) for site in sites]

    assert sum(sizes("given", {})) == 40
    assert sizes("share", {"partition.image_share": 0.25}) == [3] * 4
    # Each of 160 images falls by its hash, so this is two standard deviations.
    assert sum(sizes("anew", {"partition.split_anew": True})) == pytest.approx(80, abs=13)
