"""A disk that is full for a while, at a real site or at the coordinator, costs a study nothing."""

import errno
import os
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedprompt.client import training
from fedprompt.client.app import client_app
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.common.errors import RunError
from fedprompt.common.files import storage
from fedprompt.common.observer import Observer
from fedprompt.common.wire.transport import node_context
from fedprompt.server import handshake
from fedprompt.server.app import server_app
from fedprompt.server.deployment import runner
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.simulation.sites import SimulatedSites
from local_grid import LocalGrid
from studies import Federation, assert_same_prompts

THREE = {"partition.clients": 3, "partition.scheme": "iid", "partition.policy": "default"}
THREE |= {"rounds": 2, "min_sites": 3, "round_timeout": 20}


@pytest.fixture
def fill_disk(monkeypatch):
    monkeypatch.setattr(handshake, "_FIRST_PAUSE_SECONDS", 0.01)
    write = storage.write_atomically

    def fill(pattern, times, is_wholly_full):
        """From its first write of such a file, so many of site-2's writes fail."""
        failed = []

        def write_or_fail(path, *rest, **options):
            is_hit = Path(path).match(pattern) or (failed and is_wholly_full)
            if "site-2" in path.parts and is_hit and len(failed) < times:
                failed.append(path)
                raise OSError(errno.ENOSPC, "No space left on device")
            write(path, *rest, **options)

        monkeypatch.setattr(storage, "write_atomically", write_or_fail)
        return failed

    return fill


def real_grid(federation, keys=3):
    """Unlike a simulated site, a real one lasts from one message to the next."""
    info, kept = federation.plan.info, {}
    simulated = SimulatedSites(federation.folder.path, info.id, info.study.compute)
    client = client_app(lambda context: kept.setdefault(context.node_id, simulated(context)))
    grid = LocalGrid(client, 3)
    grid.get_nodes = lambda: [
        SimpleNamespace(node_id=node, public_key=grid.partitions[node], last_activated_at="")
        for node in grid.get_node_ids()
    ]
    grid.sites = {f"site-{number + 1}": number for number in range(keys)}
    grid.reply_arrived = threading.Event()
    return grid


def as_real_sites(federation, keys=3):
    grid, stop = real_grid(federation, keys), threading.Event()
    app = server_app(federation.folder, Observer(), stop, site_keys=lambda: grid.sites)
    app(grid, node_context(1))
    return federation


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("first_file", ["audit-end.json", "round-2.safetensors"])
def test_a_full_disk_changes_nothing(pictures, tmp_path, fill_disk, is_masked, first_file):
    settings = THREE | {"secure_aggregation": is_masked}
    calm, full = (Federation(tmp_path / name, pictures, "vpt", settings) for name in "ab")
    as_real_sites(calm)
    failed = fill_disk(first_file, 8, is_wholly_full=True)
    as_real_sites(full)
    assert len(failed) == 8
    assert_same_prompts(full.prompts, calm.prompts)
    assert full.folder.summary()["confusion"] == calm.folder.summary()["confusion"]


def test_a_site_that_the_others_went_on_without_comes_back(pictures, tmp_path, fill_disk):
    made = Federation(tmp_path / "run", pictures, "vpt", THREE | {"min_sites": 2, "rounds": 6})
    fill_disk("round-1.safetensors", 5, is_wholly_full=True)
    accepted = [record["accepted"] for record in as_real_sites(made).folder.rounds()]
    assert (accepted[0], accepted[-1]) == (2, 3)


def test_a_round_that_cannot_be_stored_is_trained_once(pictures, tmp_path, fill_disk, monkeypatch):
    """In a private study each training is paid for."""
    trained, train = [], training.train
    monkeypatch.setattr(training, "train", lambda *given: trained.append(1) or train(*given))
    failed = fill_disk("round-1.safetensors", 3, is_wholly_full=False)
    as_real_sites(Federation(tmp_path / "run", pictures, "vpt", THREE | {"rounds": 1}))
    assert (len(failed), len(trained)) == (3, 3)


@pytest.mark.parametrize("file", ["sums-*.safetensors", "counts-*.json"])
def test_what_cannot_be_stored_is_paid_for_once(pictures, tmp_path, fill_disk, file):
    """Sums have no later round, so their site is waited for though the others suffice."""
    (tmp_path / "policy.toml").write_text('feature_sums = "clear"\nmin_summed_images = 1')
    settings = {"partition.policy": tmp_path / "policy.toml", "privacy.epsilon": 50}
    fewest = 1 if file.startswith("sums") else 3
    made = Federation(
        tmp_path / "run", pictures, "oneshot", THREE | settings | {"min_sites": fewest}
    )
    failed = fill_disk(file, 3, is_wholly_full=False)
    (record,) = as_real_sites(made).folder.rounds()
    assert (len(failed), record["accepted"]) == (3, 3)
    first, second = (Ledger.read(made.folder.path / f"sites/site-{n}") for n in (1, 2))
    assert len(first.charges()) == len(second.charges())


def test_a_disk_that_stays_full_fails_the_study_by_name(pictures, tmp_path, fill_disk):
    settings = THREE | {"secure_aggregation": True, "round_timeout": 1}
    made = Federation(tmp_path / "run", pictures, "vpt", settings)
    failed = fill_disk("round-1.safetensors", 10**6, is_wholly_full=True)
    with pytest.raises(RunError, match=r"unavailable: site-2\. .* sites=site-1,site-3,NEW_SITE$"):
        as_real_sites(made)
    assert len(failed) < 30


def test_a_masked_study_names_a_site_that_was_revoked(pictures, tmp_path):
    made = Federation(tmp_path / "run", pictures, "vpt", THREE | {"secure_aggregation": True})
    with pytest.raises(RunError, match=r"not-connected: site-3\. .* without site-3"):
        as_real_sites(made, keys=2)


@pytest.fixture
def on_full_coordinator(monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(runner, "reporting", lambda *_: nullcontext())
    write = storage.write_atomically

    def run(federation, files, times):
        """The study's outcome, if the first writes of each of these files fail."""
        folder, left = federation.folder.path, Counter(dict.fromkeys(files, times))

        def write_or_fail(path, *rest, **options):
            if left[name := os.path.relpath(path, folder)]:
                left[name] -= 1
                raise OSError(errno.ENOSPC, "No space left on device")
            write(path, *rest, **options)

        monkeypatch.setattr(storage, "write_atomically", write_or_fail)
        study = runner._RunningStudy(
            folder.name, ControlFiles(folder.parent), real_grid(federation)
        )
        study.run()
        return study.outcome, left.total()

    return run


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_coordinators_full_disk_changes_nothing(
    pictures, tmp_path, on_full_coordinator, is_masked
):
    settings = THREE | {"secure_aggregation": is_masked, "round_timeout": 300}
    calm, full = (Federation(tmp_path / name, pictures, "vpt", settings) for name in "ab")
    as_real_sites(calm)
    files = ["progress.json", "checkpoint.safetensors", "model.safetensors", "rounds.jsonl"]
    files += [".spares/rounds.jsonl", "summary.json", "evidence.json"]
    assert on_full_coordinator(full, files, 1) == ({"state": "finished"}, 0)
    assert_same_prompts(full.prompts, calm.prompts)
    assert [record["round"] for record in full.folder.rounds()] == [1, 2]
    assert full.folder.summary()["confusion"] == calm.folder.summary()["confusion"]


def test_a_coordinator_that_stays_full_fails_the_study(pictures, tmp_path, on_full_coordinator):
    made = Federation(tmp_path / "run", pictures, "vpt", THREE | {"round_timeout": 1})
    outcome, left = on_full_coordinator(made, ["progress.json"], 20)
    assert left
    assert outcome["state"] == "failed"
    assert "No space left on device. Make room" in outcome["error"]
