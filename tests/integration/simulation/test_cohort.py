"""A run keeps the images, labels, patients and split that it began with."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from fedprompt import api
from fedprompt.client.data.cohort import Cohort
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import resolve
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.comparison import running
from fedprompt.simulation.comparison.design import Design
from fedprompt.simulation.preparation import plan_new, plan_resumed
from layouts import table
from scans import write_images

SHARED = {"backbone.model": "tiny", "partition.clients": 2, "rounds": 1}


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def begin(path, data, settings=None):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    values = SHARED | {"method": "promptfl", "data.path": str(data)} | (settings or {})
    plan = plan_new(resolve(values), Observer())
    plan.write(folder)
    return folder, plan


def edit(path, drop=(), **changes):
    stored = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in stored.items() if key not in drop}))


def store_as(release, folder):
    added = {"edition": 2} if release == "0.2.0" else {}
    edit(folder.path / "splits.json", ("patients", "from_first_release"), format=1, **added)


def rows(plan):
    return [
        (site, part, s.name, s.label, s.group, s.findings, s.unknown)
        for site, parts in plan.sites.items()
        for part, samples in parts.items()
        for s in samples
    ]


@pytest.fixture
def labels(tmp_path, tiny):
    patients = [f"p{n // 2}" for n in range(32)]
    return table(tmp_path / "data", label=["é", "b"] * 16, patient=patients, ward=["x", "y"] * 16)


@pytest.fixture
def with_masks(tmp_path, tiny):
    """A run that was dealt masks as cases, as release 0.1.0 did without being told to."""
    names = [f"{c}/{n}{end}" for c in "ab" for n in range(8) for end in (".png", "_mask.png")]
    data = tmp_path / "data"
    write_images(data, names)
    folder, plan = begin(tmp_path / "out/promptfl/seed-0", data, {"data.keep_all_images": True})
    study = json.loads(folder.info_path.read_text())["study"]
    del study["data"]["keep_all_images"]
    edit(folder.info_path, study=study)
    store_as("0.1.0", folder)
    assert len(rows(plan)) == 2 * api.check(data).images
    return folder, plan


def test_a_run_goes_on_with_its_cohort_whatever_the_table_says_now(tmp_path, labels):
    folder, plan = begin(tmp_path / "run", labels)
    labels.write_text("no table at all")
    assert rows(plan_resumed(folder, {}, Observer())) == rows(plan)
    launch.in_this_process(folder, Observer(), threads=1)
    tested = [row for row in rows(plan) if row[1] == "test"]
    assert folder.summary()["images"] == len(tested)
    with pytest.raises(api.InputError, match="needs a header"):
        plan_resumed(folder, {"evidence.subgroups": ["ward=x|y"]}, Observer())


def test_evaluate_knows_the_training_images_from_the_cohort(tmp_path, labels):
    folder, plan = begin(tmp_path / "run", labels)
    launch.in_this_process(folder, Observer(), threads=1)
    model, copy = api.load_run(folder.path).model(), labels.with_name("copy.csv")
    copy.write_bytes(labels.read_bytes())
    tested = sum(row[1] == "test" for row in rows(plan))
    labels.write_text("no table at all")
    assert model.evaluate(copy).scores["images"] == tested
    moved = labels.parent.rename(tmp_path / "moved") / copy.name
    assert model.evaluate(moved).scores["used_by_model"]["images"] == 32 - tested
    write_images(moved.parent, ["000.png"], seed=9)
    trained = f"{sum(row[1] == 'train' for row in rows(plan))} of these 32 images"
    assert f"{trained} have the names" in model.evaluate(moved).scores["warnings"][0]


def test_subgroups_that_are_chosen_later_come_from_the_table(tmp_path, labels):
    folder, _ = begin(tmp_path / "run", labels)
    plan = plan_resumed(folder, {"evidence.subgroups": ["ward=x|y"]}, Observer())
    found = {(s.label, s.trait("ward")) for s in plan.sites["site-1"]["train"]}
    assert found == {("é", "x"), ("b", "y")}


def test_patients_that_only_the_check_finds_are_kept(tmp_path, tiny):
    names = [f"{c}/patient{c}{n // 2}/{n}.png" for c in "ab" for n in range(16)]
    write_images(tmp_path / "data", names)
    folder, plan = begin(tmp_path / "run", tmp_path / "data")
    assert len(set(Cohort.read(folder.path).patients.values())) == 16
    assert rows(plan_resumed(folder, {}, Observer())) == rows(plan)


def test_findings_of_any_name_are_kept(tmp_path, tiny):
    columns = {"a|b": [1, 0, -1, 0] * 8, "?c": [1, 1, -1, 0] * 8, "a": [0, -1, 1, 0] * 8}
    folder, plan = begin(
        tmp_path / "run", table(tmp_path / "data", **columns), {"task": "multi-label"}
    )
    assert len({row[5:] for row in rows(plan)}) == 4
    assert rows(plan_resumed(folder, {}, Observer())) == rows(plan)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_older_run_gains_its_patients_when_it_resumes(tmp_path, labels, release):
    folder, plan = begin(tmp_path / "run", labels)
    whole = Cohort.read(folder.path)
    store_as(release, folder)
    assert Cohort.read(folder.path).patients is None
    resumed = plan_resumed(folder, {}, Observer())
    assert rows(resumed) == rows(plan)
    resumed.write(folder)
    assert vars(Cohort.read(folder.path)) == vars(whole) | {"from_first_release": release < "0.2"}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_migration_that_is_killed_loses_nothing(tmp_path, labels):
    folder, plan = begin(tmp_path / "run", labels)
    store_as("0.2.0", folder)
    before = (folder.path / "splits.json").read_bytes()
    cohort = plan_resumed(folder, {}, Observer()).cohort
    if not (child := os.fork()):
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        try:
            cohort.write(folder.path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert (folder.path / "splits.json").read_bytes() == before
    assert rows(plan_resumed(folder, {}, Observer())) == rows(plan)


def test_a_run_of_the_first_release_keeps_images_that_are_now_left_out(with_masks):
    folder, plan = with_masks
    assert rows(plan_resumed(folder, {}, Observer())) == rows(plan)
    launch.in_this_process(folder, Observer(), threads=1)
    assert folder.summary()["train_images"] == sum(row[1] == "train" for row in rows(plan))


def test_its_comparison_does_not_grow_on_other_images(with_masks, tmp_path):
    shared = SHARED | {"data.path": str(tmp_path / "data")}
    for design in (Design(["promptfl", "vpt"], 1, shared), Design(["promptfl"], 2, shared)):
        with pytest.raises(api.InputError, match=r"began under release 0\.1\.0"):
            running.plan_runs(design, tmp_path / "out", Observer())


def test_its_comparison_grows_where_the_data_is_read_as_before(tmp_path, labels):
    folder, plan = begin(tmp_path / "out/promptfl/seed-0", labels)
    store_as("0.1.0", folder)
    design = Design(["promptfl", "vpt"], 1, SHARED | {"data.path": str(labels)})
    plans = running.plan_runs(design, tmp_path / "out", Observer())
    assert [rows(each) for _, each in plans] == [rows(plan)] * 2


def test_its_table_may_be_one_that_is_now_refused(tmp_path, labels):
    folder, plan = begin(tmp_path / "run", labels)
    store_as("0.1.0", folder)
    labels.write_bytes(labels.read_bytes().replace("é".encode(), b"\xe9", 1))
    resumed = plan_resumed(folder, {}, told := Notes())
    assert [row[:4] for row in rows(resumed)] == [row[:4] for row in rows(plan)]
    assert "count each image as a patient" in told.notes[0]
    assert "UTF-8" in told.notes[0]


def test_pixels_that_it_may_have_decoded_differently_stop_the_run(with_masks):
    folder, _ = with_masks
    edit(folder.path / "splits.json", digest="0" * 64)
    with pytest.raises(api.InputError, match=r"release 0\.1\.0 decoded differently"):
        plan_resumed(folder, {}, Observer())


@pytest.mark.parametrize(
    ("content", "message"), [({"format": 3}, "Upgrade fedprompt"), ({"format": 1}, "is damaged")]
)
def test_a_later_or_damaged_cohort_is_refused(tmp_path, content, message):
    (tmp_path / "splits.json").write_text(json.dumps(content))
    with pytest.raises(api.InputError, match=message):
        Cohort.read(tmp_path)
