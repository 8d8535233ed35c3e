"""What began under the first rules for reading data keeps its images, pixels and splits."""

import json
from types import SimpleNamespace

import numpy as np
import openpyxl
import pytest
from flwr.app import RecordDict

from fedprompt import api
from fedprompt.client import app
from fedprompt.client.data.editions import FIRST
from fedprompt.client.data.loading import open_dataset
from fedprompt.client.deployment import service
from fedprompt.client.deployment.resources import SiteResources
from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.admission import admit
from fedprompt.client.gate.policy import Policy
from fedprompt.common.observer import Observer
from fedprompt.common.settings.compute import ComputeSettings
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.loading import resolve
from fedprompt.common.wire.messages import HelloRequest
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.comparison import running
from fedprompt.simulation.comparison.design import Design
from fedprompt.simulation.partitioning.splits import read_splits
from fedprompt.simulation.preparation import Planner, plan_resumed
from layouts import table
from scans import write_deep_png, write_images
from studies import study


@pytest.fixture
def data(tmp_path):
    ends = (".png", "_mask.png")
    names = [f"{c}/case{c}{n // 2}/{n}{end}" for c in "ab" for n in range(8) for end in ends]
    write_images(tmp_path / "data", names)
    write_deep_png(tmp_path / "data" / names[0], np.arange(192).reshape(8, 8, 3) * 20)
    return tmp_path / "data"


def names(sites):
    return [[s.name for s in part] for parts in sites.values() for part in parts.values()]


def test_a_run_resumes_and_its_comparison_grows_on_the_same_images(tmp_path, data, tiny):
    shared = {"backbone.model": "tiny", "data.path": str(data), "partition.clients": 2, "rounds": 1}
    folder = RunFolder(tmp_path / "out/promptfl/seed-0")
    folder.path.mkdir(parents=True)
    first = Planner(Observer(), FIRST).new(resolve(shared | {"method": "promptfl"}))
    first.write(folder)
    stored = json.loads((folder.path / "splits.json").read_text())
    del stored["edition"]
    (folder.path / "splits.json").write_text(json.dumps(stored))
    assert sum(map(len, names(first.sites))) == 2 * api.check(data).images

    assert names(plan_resumed(folder, {}, Observer()).sites) == names(first.sites)
    launch.in_this_process(folder, Observer(), threads=1)
    design = Design(["promptfl", "fedmap"], 1, shared)
    ((_, added),) = running.planned(design, tmp_path / "out", Observer())
    assert (names(added.sites), added.edition) == (names(first.sites), FIRST)


def site(path, state, has_earlier=False, **own):
    data = DataSettings(path=str(path), **own)
    return SiteResources(data, state, [], ComputeSettings(), Observer(), has_earlier)


def test_a_site_keeps_the_splits_of_the_studies_that_it_was_upgraded_with(tmp_path, data):
    state, chosen = SiteState(tmp_path / "state"), study("promptfl", {"classes": ["a", "b"]})
    (state.path / ("a" * 32)).mkdir(parents=True)
    assert state.earlier_studies(Observer()) == ["a" * 32]
    (state.path / ("b" * 32)).mkdir()
    assert state.earlier_studies(Observer()) == ["a" * 32]
    before = site(data, state.path).parts_for(chosen, FIRST)
    after = site(data, state.path, group_column="folder:2")
    assert names({"": after.parts_for(chosen, FIRST)}) == names({"": before})
    assert sum(map(len, before.values())) == 2 * sum(map(len, after.parts_for(chosen).values()))


def test_a_request_gets_the_images_of_its_own_study(tmp_path, data, tiny, monkeypatch):
    (tmp_path / "state" / ("a" * 32)).mkdir(parents=True)
    monkeypatch.setattr(app, "client_app", lambda site_of: site_of(None))
    own = (DataSettings(path=str(data)), SiteState(tmp_path / "state"), [], ComputeSettings())
    served = service._app(
        SimpleNamespace(name="n", private_key=lambda: None),
        *own,
        Policy(min_train_images=1),
        Observer(),
    )
    chosen = study("promptfl", {"classes": ["a", "b"]})
    parts = [
        admit(served, HelloRequest(study_id=c * 32, study=chosen), RecordDict()).parts for c in "ab"
    ]
    assert [sum(map(len, each.values())) for each in parts] == [32, 16]


def test_data_that_is_now_refused_still_serves_those_studies(tmp_path):
    data = table(tmp_path / "data", label=["é", "b"] * 6)
    data.write_bytes(data.read_bytes().replace("é".encode(), b"\xe9", 1))
    with pytest.raises(api.InputError, match="UTF-8"):
        site(data, tmp_path)
    parts = site(data, tmp_path, True).parts_for(study("promptfl", {"classes": ["é", "b"]}), FIRST)
    assert sum(map(len, parts.values())) == 12


def test_an_error_in_a_workbook_stays_the_class_that_it_was(tmp_path):
    held, book = {"1.png": "a", "2.png": "#DIV/0!"}, openpyxl.Workbook()
    write_images(tmp_path, held)
    for row in [("image", "label"), *held.items()]:
        book.active.append(row)
    book.save(tmp_path / "x.xlsx")
    (tmp_path / "splits.json").write_text(
        json.dumps({"format": 1, "sites": {"s": {"train": held}}})
    )
    dataset = open_dataset(tmp_path / "x.xlsx", list(held.values()), edition=FIRST)
    assert {s.name: s.label for s in read_splits(tmp_path, dataset)["s"]["train"]} == held
