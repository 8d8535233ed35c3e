"""A real site owns its split, each study keeps its images, and a model's patients are left out."""

import json
import os
import shutil
from dataclasses import replace
from uuid import uuid4

import numpy as np
import pytest

from fedprompt import api
from fedprompt.client.data.images import decoding
from fedprompt.client.data.images.summary import summarize_image
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.deployment.service import SiteConfig
from fedprompt.client.deployment.site_data import SiteData, list_own_data
from fedprompt.client.deployment.state import SiteState
from fedprompt.common import migrations
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.server.deployment.submission import split_notes
from fedprompt.server.run_info import new_info
from fedprompt.simulation.partitioning.assignment import assign_sites
from hospitals import Hospital, Study, write_patients
from layouts import table as write_table
from pictures import CLASSES
from release_0_2 import RELEASE, copied, stored_data
from scans import write_dicom, write_images
from studies import study


class Notes(api.Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def start(data, state, observer=None, **own):
    settings = DataSettings(path=str(data), **{"case": "auto"} | own)  # As `site` resolves it.
    site = SiteData(settings, state, observer or api.Observer())
    site.start(list_own_data(settings))
    SiteState(state).claim(state.name, api.Observer())
    return site


def begin(site, settings=None, study_id=None):
    """Each image's part in a study that the site admits."""
    parts = site.parts_for(study_id or uuid4().hex, study("vpt", settings))
    site.keep_cohort()
    return {sample.name: part for part, samples in parts.items() for sample in samples}


def add(table, name, label, patient, copy_of=None):
    if copy_of:
        shutil.copy(table.with_name(copy_of), table.with_name(name))
    else:
        write_images(table.parent, [name], seed=list(name.encode()))
    table.write_text(f"{table.read_text()}{name},{label},{patient}\n")


def first(parts, part):
    return next(name for name in parts if parts[name] == part)


def sizes(parts):
    return {part: [*parts.values()].count(part) for part in ("train", "validation", "test")}


@pytest.fixture
def table(tmp_path):
    return write_patients(tmp_path / "data", dict.fromkeys(CLASSES, 12) | {"red_wine": 4}, 0)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 5},
        {"data.test_share": 0.7, "data.validation_share": 0.2},
        {"classes": ["blue", "green"], "data.unknown_labels": "skip"},
        {"classes": CLASSES[:3], "data.aliases": {"red_wine": "blue"}},
        {"task": "multi-label"},
    ],
)
def test_no_study_moves_anyone_even_if_it_is_the_first(table, tmp_path, settings):
    usual, site = begin(start(table, tmp_path / "usual")), start(table, tmp_path / "asked")
    assert begin(site, settings).items() <= usual.items()
    assert begin(site) == usual


@pytest.mark.parametrize(("classes", "images"), [(["blue", "green"], 24), (["cat", "dog"], 0)])
def test_a_private_study_is_not_refused_for_the_site_s_labels(table, state, classes, images):
    told, settings = Notes(), {"classes": classes, "privacy.epsilon": 8}
    for _ in range(2):
        assert len(begin(start(table, state, told), settings, "a" * 32)) == images
    assert f"Left out {40 - images} images whose labels the study lacks." in told.notes


def test_rows_that_only_a_study_s_task_can_use_keep_their_patient_s_part(table, state):
    add(table, "both.png", "blue", 5000)
    table.write_text(f"{table.read_text()}both.png,green,5000\n")
    site = start(table, state)
    usual, findings = begin(site), begin(site, {"task": "multi-label", "seed": 3})
    assert findings == usual | {"both.png": usual["5000.png"]}


def test_check_shows_the_site_s_split_with_its_own_shares_and_its_stored_one(table, state):
    config = SiteConfig.parse(table, state, (), None, {"data.test_share": 0.5})
    parts = begin(start(table, state, test_share=config.data.test_share))
    assert api.check(table, settings={"data.test_share": 0.5}).parts == sizes(parts)
    assert api.check(table).parts != sizes(parts)
    assert api.check(table, state=state, settings={"seed": 4}).parts == sizes(parts)
    assert begin(start(table, state)) == parts
    assert "own split" in split_notes({"data.test_share": 0.5})[0]
    assert split_notes({"seed": 1}) == []


def test_patients_are_added_and_nobody_changes_part(table, state):
    before = begin(start(table, state))
    tested = first(before, "test")
    for number in range(30):
        add(table, f"new{number}.png", "red_wine", 100 + number)
    add(table, "later.png", "amber", tested.removesuffix(".png"))
    table.with_name(tested).unlink()
    after = begin(start(table, state))
    assert (after["later.png"], before.pop(tested)) == ("test", "test")
    assert before.items() <= after.items()
    # A new export may number the same patients anew.
    table.write_text(table.read_text().replace(",50", ",70"))
    assert before.items() <= begin(start(table, state)).items()


def test_a_copy_that_joins_two_parts_takes_the_training_images_out(table, state):
    before, told = begin(start(table, state)), Notes()
    trained, tested = first(before, "train"), first(before, "test")
    add(table, "copy.png", "amber", trained.removesuffix(".png"), copy_of=tested)
    del before[trained]
    for _ in range(2):
        assert begin(start(table, state, told)) == before | {"copy.png": "test"}
    assert any("1 training images are left out" in note for note in told.notes)


def test_the_data_s_own_overlap_stays_out_and_its_later_split_moves_nobody(tmp_path, state):
    columns = {"label": ["blue", "green"] * 12, "patient": [f"p{n}" for n in (*range(23), 0)]}
    data = write_table(tmp_path / "data", split=["train"] * 18 + ["test"] * 6, **columns)
    before, told = begin(start(data, state)), Notes()
    assert ("000.png" in before, len(before)) == (False, 23)
    assert begin(start(data, state)) == before
    data.write_text(
        data.read_text().replace('"train"', '"test"', 4).replace('"test"', '"train"', 1)
    )
    assert begin(start(data, state, told)) == before
    assert any("3 images into another part" in note for note in told.notes)


def test_a_study_keeps_the_images_that_it_began_with(table, state):
    before = begin(start(table, state), study_id="a" * 32)
    add(table, "new.png", "blue", 1)
    add(table, "other.png", "violet", 2)
    os.utime(table.with_name("5000.png"))
    assert begin(start(table, state), study_id="a" * 32) == before


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("cause", ["are gone", "have other pixels"])
def test_a_file_that_is_gone_or_changed_stops_the_study(table, state, cause, restarts):
    site, file = start(table, state), table.with_name("5001.png")
    before, intact, times = begin(site, study_id="a" * 32), file.read_bytes(), file.stat()
    file.unlink()
    if "pixels" in cause:
        write_images(table.parent, [file.name])
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    site = start(table, state) if restarts else site
    with pytest.raises(api.InputError, match=rf"1 images {cause}.*5001\.png"):
        begin(site, study_id="a" * 32)
    assert begin(site)
    file.write_bytes(intact)
    assert begin(site, study_id="a" * 32) == before


def test_only_a_code_tells_the_coordinator_of_a_changed_label(table, state, tmp_path):
    run = Study(tmp_path / "run", [Hospital("A", table, state)], "vpt").run()
    run.folder.summary_path.unlink()
    table.write_text(table.read_text().replace("5001.png,amber", "5001.png,blue"))
    with pytest.raises(api.RunError, match="data-unreadable"):
        run.run()
    assert "1 images have another label (5001.png)" in (state / "site.log").read_text()
    assert "5001" not in str(run.replies())


def test_a_study_that_waits_for_a_decision_fixes_nothing(table, state, tmp_path):
    with pytest.raises(api.RunError, match="awaiting_approval"):
        Study(tmp_path / "run", [Hospital("A", table, state, approval=True)], "vpt").run()
    assert not list(state.rglob("cohort.json"))


def test_unchanged_files_are_decoded_once(table, state, monkeypatch):
    for number in range(2):
        write_dicom(
            table.with_name(f"IM{number}"), np.arange(64, dtype=np.uint16).reshape(8, 8) + number
        )
        table.write_text(f"{table.read_text()}IM{number},blue,{number}\n")
    start(table, state)
    decoded, decode = [], decoding.Files.open
    monkeypatch.setattr(decoding.Files, "open", lambda f, n: decoded.append(n) or decode(f, n))
    write_images(table.parent, ["5003.png"])
    for settings in ({}, {"data.window": [30, 60]}, {"data.window": [30, 60]}, {"seed": 1}):
        parts = start(table, state).parts_for(uuid4().hex, study("vpt", settings))
    assert sorted(decoded) == ["5003.png", "IM0", "IM1"]
    assert all(s.content == summarize_image(s).content for part in parts.values() for s in part)
    (state / "checked-images.json").write_text("{")
    assert begin(start(table, state))


def test_a_damaged_split_is_never_drawn_anew_in_silence(table, state):
    begin(start(table, state))
    (state / "cohort.json").write_text('{"format": 1, "images": 3}')
    with pytest.raises(api.InputError, match="delete it to split anew"):
        start(table, state)


def validate(out, hospitals, model):
    run = Study(out, hospitals, "vpt")
    run.folder.info_path.unlink()
    run.folder.write_info(new_info(resolve(given_values(None, {"given_model": model})), []))
    return api.load_run(run.run().folder.path)


def test_a_given_model_is_not_scored_on_the_patients_of_its_study(table, state, tmp_path):
    site = Hospital("A", table, state, {"test_share": 0.4}, min_count=1)
    trained = Study(tmp_path / "run", [site], "vpt").run().folder
    rows = json.loads((state / trained.info().id / "cohort.json").read_text())["images"]
    parts = {name: row[1] for name, row in rows.items()}
    add(table, "again.png", "amber", first(parts, "train").removesuffix(".png"))
    add(table, "copy.png", "amber", 1, copy_of=first(parts, "validation"))
    add(table, "new.png", "amber", 2)
    model = api.load_run(trained.path).model().export(tmp_path / "exported.safetensors")
    run = validate(tmp_path / "own", [site], model)
    assert run.summary["images"] == sizes(parts)["test"] + 1
    page = run.report().read_text()
    assert ("External validation" in page, "A took part in the model" in page) == (False, True)
    assert ModelFile.read(run.path / "model.safetensors").origin == trained.info().id
    SiteState(state).claim("A", api.Observer())
    scores = api.load_site_models(state).model().evaluate(table).scores
    assert (scores["images"], scores["warnings"]) == (run.summary["images"], [])
    assert scores["used_by_model"]["images"] == 43 - scores["images"]

    # Another hospital numbers its patients in the same way.
    other = write_patients(tmp_path / "other", dict.fromkeys(CLASSES, 10), 1)
    run = validate(
        tmp_path / "external", [Hospital("B", other, tmp_path / "B", min_count=1)], model
    )
    assert (run.summary["images"], "External validation" in run.report().read_text()) == (40, True)
    assert api.load_site_models(state).model().evaluate(other).scores["images"] == 40
    replace(ModelFile.read(model), study_id=None).write(tmp_path / "older.safetensors")
    run = validate(
        tmp_path / "unknown",
        [Hospital("B", other, tmp_path / "B", min_count=1)],
        tmp_path / "older.safetensors",
    )
    page = run.report().read_text()
    assert ("External validation" in page, "lacks the id" in page) == (False, True)


def older_id(name):
    return json.loads((RELEASE / "federation/runs" / name / "run.json").read_text())["id"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return stored_data(tmp_path_factory.mktemp("stored"))


def drawn_with(data, seed):
    settings = {"seed": seed, "partition.clients": 1}
    assigned = assign_sites(study("vpt", settings | {"data.path": data}))
    return {s.name: part for part, samples in assigned.sites["site-1"].items() for s in samples}


def test_only_the_studies_of_an_older_release_keep_their_own_split(stored, tmp_path):
    state, data = copied("federation/state/west", tmp_path), stored / "west"
    site = start(data, state)
    assert begin(site, {"seed": 9}, older_id("overlap")) == drawn_with(data, 2)
    assert begin(site, {"seed": 2}) == drawn_with(data, 0) != drawn_with(data, 2)


def test_the_site_s_split_starts_from_that_of_its_older_studies(stored, tmp_path):
    """Here only a kept model tells of one."""
    state, data, key = tmp_path / "west", stored / "west", older_id("overlap")
    model = ModelFile.read(RELEASE / "federation/runs/sums/model.safetensors")
    header = {"study": model.study.model_dump(mode="json") | {"seed": 2}}
    (state / key).mkdir(parents=True)
    storage.write_tensors(state / key / "model.safetensors", {}, header, migrations.MODEL)
    SiteState(state).claim("west", api.Observer())
    assert api.check(data, state=state).parts == sizes(drawn_with(data, 2))
    assert begin(start(data, state)) == drawn_with(data, 2)
    (state / "cohort.json").unlink()
    assert begin(start(data, state)) == drawn_with(data, 0)


@pytest.mark.parametrize("is_exported", [False, True])
def test_an_older_model_is_known_by_its_run_folder_or_its_name(stored, tmp_path, is_exported):
    site = start(stored / "south", copied("federation/state/south", tmp_path))
    model = RELEASE / "federation/runs/sums"
    if is_exported:
        model = shutil.copy(model / "model.safetensors", tmp_path / "exported.safetensors")
    given = resolve(given_values(None, {"given_model": model})).shareable()
    assert given.given_study == ("sums" if is_exported else older_id("sums"))
    scored = set(map(split_unit, site.parts_for(uuid4().hex, given)["test"]))
    assert scored == {n for n, part in drawn_with(stored / "south", 0).items() if part == "test"}
    assert site.made_model(given)
