"""For the tests of `release-0.2/`, whose README says what it holds."""

import csv
import hashlib
import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from commands import wait_until
from fedprompt import api
from pictures import picture, write_class_folders
from ports import free_port

RELEASE = Path(__file__).with_name("release-0.2")
SITES = ("north", "south", "west")


def recorded():
    return json.loads((RELEASE / "expected.json").read_text())


def copied(name, folder):
    """Tests open only copies, since opening a file may migrate it."""
    source = RELEASE / name
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name)


def stored_data(root):
    assert write_data(root) == recorded()["data"], "these are not the images of the stored runs"
    return root


def write_data(root):
    """Returns a digest of the images' names and pixels."""
    write_class_folders(root / "pictures", 18)
    write_class_folders(root / "unseen", 1, seed=1)
    for seed, site in enumerate(SITES, start=2):
        write_class_folders(root / site, 10, seed=seed)
    (root / "findings").mkdir()
    random, rows = np.random.default_rng(0), [["image", "blue", "green", "red"]]
    for number in range(72):
        has = random.random(3) < (0.3, 0.4, 0.5)
        picture(70 + 100 * has[::-1], random).save(root / "findings" / f"{number}.png")
        rows.append([f"{number}.png", *np.where(random.random(3) < 0.1, -1, has)])
    with (root / "findings/labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.png")):
        with Image.open(path) as image:
            digest.update(path.relative_to(root).as_posix().encode() + image.tobytes())
    return digest.hexdigest()


def predicted(model, data, uncertainty=False):
    """For one unseen image of each colour, as JSON holds it."""
    return [
        {
            "label": each.label,
            "logits": each.logits,
            "probabilities": each.probabilities,
            "flagged": each.flagged,
            "candidates": None if each.candidates is None else list(each.candidates),
            "unfamiliar": each.unfamiliar,
        }
        for each in model.predict(sorted(data.glob("unseen/*/0.png")), uncertainty=uncertainty)
    ]


def assert_predicts(model, data, expected):
    found = predicted(model, data, uncertainty=expected[0]["candidates"] is not None)
    for new, old in zip(found, expected, strict=True):
        close = {k: pytest.approx(old[k], abs=1e-3, rel=1e-4) for k in ("logits", "probabilities")}
        assert new == old | close, f"{new} was {old}"


def assert_scores(run, expected):
    found = {key: run.summary.get(key) for key in expected}
    assert found == pytest.approx(expected, abs=1e-4), f"{found} was {expected}"


def assert_same_tensors(run, stored, folder):
    """Both models are exported by this release, which may name tensors in its own way."""
    new = load_file(run.model().export(folder / "new.safetensors"))
    old = load_file(api.load_model(copied(stored, folder)).export(folder / "old.safetensors"))
    assert new.keys() == old.keys(), f"{[*new]} were {[*old]}"
    for name in old:
        np.testing.assert_allclose(new[name], old[name], rtol=1e-4, atol=1e-4, err_msg=name)


class Deployment:
    """The coordinator and the sites of a folder with `kits`, `runs` and `state`, over TLS."""

    def __init__(self, folder, data, observer=None):
        self.folder, self.data, self.observer = folder, data, observer
        self.kit, self._stop, self._threads = folder / "kits/server", threading.Event(), []
        port = free_port()
        for manifest in folder.glob("kits/*/kit.json"):
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"port": port}))

    def __enter__(self):
        try:
            self._start(api.serve_coordinator, self.kit, runs=self.folder / "runs", metrics_port=0)
            self._wait_until(lambda status: status["running"])
            own = {"compute.device": "cpu", "compute.precision": "fp32", "compute.threads": 1}
            for site in SITES:
                places = {"data": self.data / site, "state": self.state(site)}
                self._start(api.serve_site, self.folder / "kits" / site, settings=own, **places)
            self._wait_until(lambda status: all(status["sites"][s] == "online" for s in SITES))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._stop.set()
        for thread in self._threads:
            thread.join(30)

    def state(self, site):
        return self.folder / "state" / site

    def play(self, settings):
        """Submits a study, and gives its status once it has ended or waits for an approval."""

        def has_halted(status):
            own = status["studies"][settings["name"]]
            return own["state"] not in ("queued", "running") or own.get("task") == "approval"

        api.submit(kit=self.kit, settings=settings)
        try:
            self._wait_until(has_halted)
            return api.status(kit=self.kit)["studies"][settings["name"]]
        finally:
            with suppress(api.InputError):  # It has ended by itself.
                api.stop(settings["name"], kit=self.kit)

    def _start(self, serve, kit, **options):
        options |= {"observer": self.observer, "stop": self._stop}
        self._threads.append(
            threading.Thread(target=serve, args=[kit], kwargs=options, daemon=True)
        )
        self._threads[-1].start()

    def _wait_until(self, condition):
        def holds():
            assert all(thread.is_alive() for thread in self._threads), "a service has ended"
            return condition(api.status(kit=self.kit))

        wait_until(holds, 120)
