"""No patient and no copy lies on both sides of a split, and `check` shows the split of the run."""

import shutil
from collections import Counter

import pytest
from PIL import Image

from fedprompt import api
from fedprompt.client.data.splitting import split_unit
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.partitioning.assignment import assign_sites
from fedprompt.simulation.preparation import plan_new
from layouts import read, table
from pictures import write_class_folders
from studies import Federation, study


def dealt(data, settings=None):
    chosen = study("vpt", {"data.path": data, "classes": ()} | (settings or {}))
    sites = assign_sites(chosen).sites
    return [(site, s) for site, parts in sites.items() for part in parts.values() for s in part]


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_at_one_site_in_one_part(tmp_path, seed):
    data = write_class_folders(tmp_path / "data", 12)
    for file in list(data.rglob("*.png")):
        Image.open(file).save(file.with_name(f"copy-{file.stem}.bmp"))
    found = dealt(data, {"seed": seed, "partition.clients": 3})
    assert len(found) == 96
    assert len({(site, s.part, s.content, split_unit(s)) for site, s in found}) == 48


def test_copies_chain_patients_together_but_blank_images_do_not(tmp_path):
    data = table(tmp_path, label="ab" * 4, patient=["p", "q", "q", "r", "s", "t", "u", ""])
    for source, copy in ((0, 1), (2, 3), (6, 7)):
        shutil.copy(tmp_path / f"00{source}.png", tmp_path / f"00{copy}.png")
    for blank in (4, 5):
        Image.new("RGB", (8, 8)).save(tmp_path / f"00{blank}.png")
    assert "".join(sample.group for sample in read(data).samples) == "ppppstuu"


def test_a_held_out_patient_s_training_images_are_left_out_and_counted(tmp_path, tiny):
    patients = [f"p{n}" for n in (*range(38), 0, 1)]
    split = ["train"] * 28 + ["test"] * 12
    data = table(tmp_path / "data", label="ab" * 20, patient=patients, split=split)
    shutil.copy(data.with_name("030.png"), data.with_name("002.png"))
    settings = {"classes": (), "partition.clients": 2, "rounds": 1}
    run = Federation(tmp_path / "run", data, "vpt", settings).run()
    names = {s.name for parts in run.plan.sites.values() for part in parts.values() for s in part}
    assert (len(names), names & {"000.png", "001.png", "002.png"}) == (37, set())
    assert run.folder.info().images["overlap"] == 3
    page = api.load_run(run.folder.path).report().read_text()
    assert "<b>3</b>training images of held-out patients" in page


@pytest.fixture
def two_sites(tmp_path):
    """Both number their patients from 1, and each patient has two images."""
    patients = [1 + n // 2 for n in range(24)] * 2
    return table(tmp_path / "data", label="aabb" * 12, patient=patients, site="x" * 24 + "y" * 24)


def test_two_sites_with_the_same_ids_have_different_patients(two_sites):
    assert len({split_unit(sample) for _, sample in dealt(two_sites)}) == 24
    assert any("12 ids occur at several sites" in note for note in api.check(two_sites).notes)


@pytest.mark.parametrize(
    "settings", [{}, {"seed": 3}, {"partition.clients": 6}, {"partition.split_seed": 2}]
)
def test_check_shows_the_split_of_the_simulation(two_sites, settings):
    counts = Counter((s.part, s.label) for _, s in dealt(two_sites, settings))
    shown = api.check(two_sites, settings=settings).splits
    assert {(part, label): n for part in shown for label, n in shown[part].items() if n} == counts


def test_partition_writes_out_the_parts_and_the_patients(two_sites, tmp_path):
    def patients(samples):
        units = {split_unit(sample) for sample in samples}
        return {
            frozenset((s.content, s.part) for s in samples if split_unit(s) == u) for u in units
        }

    api.partition(out=tmp_path / "sites", settings={"data.path": two_sites, "seed": 3})
    simulated = [sample for site, sample in dealt(two_sites, {"seed": 3}) if site == "y"]
    assert patients(read(tmp_path / "sites/y").samples) == patients(simulated)


def test_a_simulation_of_a_given_model_leaves_out_the_patients_of_its_run(tmp_path):
    data = write_class_folders(tmp_path / "data", 20)
    trained = Federation(tmp_path / "run", data, "vpt", {"rounds": 1}).run().folder
    settings = {"given_model": trained.path, "data.path": data, "partition.clients": 1}
    (folder := RunFolder(tmp_path / "again")).path.mkdir()
    plan_new(resolve(given_values(None, settings)), Observer()).write(folder)
    launch.in_this_process(folder, Observer(), 1)
    assert folder.summary()["images"] == trained.summary()["images"]
    assert "External validation" not in api.load_run(folder.path).report().read_text()
    used = shutil.copytree(data, tmp_path / "used")
    for name in (s.name for _, s in dealt(data, {"partition.clients": 4}) if s.part == "test"):
        (used / name).unlink()
    with pytest.raises(api.InputError, match="export the model"):
        api.load_run(trained.path).model().evaluate(used)
