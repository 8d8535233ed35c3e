"""A lead with their own kit, against a real coordinator and real sites."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image, ImageOps

from commands import fedprompt, wait_until
from fedprompt import api
from services import Services

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from fedprompt.cli.main import main; main()"
)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    with Services(folder, sites=3, relayed=False, leads=["chair", "former"]) as services:
        for file in folder.glob("data/site-2/**/*.png"):
            ImageOps.invert(Image.open(file)).save(file)
        label = max(folder.glob("data/site-3/train/*"), key=lambda each: len([*each.iterdir()]))
        label.rename(label.with_name("Zzmisspelt"))
        for name in ("server", *services.sites):
            services.start(name)
        wait_until(lambda: {*api.status(kit=services.kit)["sites"].values()} == {"online"})
        yield services


def as_lead(services, *arguments):
    command = [sys.executable, "-P", "-c", WITHOUT_TORCH, *map(str, arguments)]
    command += ["--kit", str(services.folder / "kits/chair")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def study_file(services, **settings):
    study = {"classes": services.classes, "backbone": {"model": "tiny"}} | settings
    (file := services.folder / "study.json").write_text(json.dumps(study))
    return file


def test_the_survey_finds_inverted_images_and_a_misspelt_label(services):
    printed = as_lead(services, "survey", study_file(services), "--json")
    flags = {site: " ".join(own["flags"]) for site, own in json.loads(printed)["sites"].items()}
    assert flags["site-1"] == ""
    assert "inverted" in flags["site-2"]
    assert "1 label that no class matches" in flags["site-3"]
    assert "Zzmisspelt" not in printed
    assert "survey" in [each.name for each in api.audit(services.state("site-1")).studies]
    page = services.folder / "survey.html"
    assert "Flag: site-2" in as_lead(services, "survey", study_file(services), "--out", page)
    assert "data:image/svg+xml" in page.read_text()


def test_a_lead_submits_follows_and_downloads_a_study_with_their_own_codebook(services):
    lines = [f'{json.dumps(name)} = ["a photo of {name}"]' for name in services.classes]
    (services.folder / "words.toml").write_text("\n".join(["[classes]", *lines]))
    settings = {"fedmap": {"codebook": "words.toml"}, "sites": ["site-1", "site-2"]}
    file = study_file(services, name="remote", rounds=2, **settings)
    assert "fedprompt download remote" in as_lead(services, "submit", file, "--wait")
    assert "submitted by chair" in as_lead(services, "status")
    (services.runs / "remote/run.json").write_text("{")
    as_lead(services, "submit", "--set=name=remote")
    assert "no class matches" in as_lead(services, "survey")
    for _ in range(2):
        as_lead(services, "download", "remote", "--out", copy := services.folder / "copy")
    for name in ("run.json", "model.safetensors", "report.html"):
        assert (copy / name).read_bytes() == (services.runs / "remote" / name).read_bytes()
    assert "a photo of" in (copy / "run.json").read_text()
    with pytest.raises(api.InputError, match="in use"):
        api.download("remote", kit=services.folder / "kits/chair", out=services.folder / "data")
    with pytest.raises(api.InputError, match="has no study"):
        api.download("../kits/server", kit=services.folder / "kits/chair", out=copy)


def with_key_of(key, kit, name):
    """A copy of `kit` with another kit's key, so that only the coordinator can tell."""
    copy = shutil.copytree(kit, kit.with_name(f"posing-as-{kit.name}"))
    shutil.copy(key, copy / name)
    own, other = (json.loads((each / "kit.json").read_text()) for each in (kit, key.parent))
    (copy / "kit.json").write_text(json.dumps(own | {"public_key": other["public_key"]}))
    return copy


def test_only_a_valid_leads_key_steers_a_study(services):
    kits = services.folder / "kits"
    services.submit("long", rounds=5000, sites=["site-1", "site-2"], min_sites=2)
    assert api.status(kit=kits / "former")["running"]
    api.revoke("former", kit=services.kit)
    posing = with_key_of(kits / "site-1/site.key", kits / "chair", "lead.key")
    new = {"name": "new", "classes": services.classes}
    for kit, why in (
        (kits / "former", "revoked"),
        (posing, "no lead's"),
        (kits / "site-1", "site"),
    ):
        for action in (
            api.status,
            api.stop,
            api.survey,
            lambda kit: api.submit(kit=kit, settings=new),
            lambda kit: api.download("long", kit=kit, out=services.folder / "stolen"),
        ):
            with pytest.raises(api.InputError, match=why):
                action(kit=kit)
    assert not (services.folder / "stolen").exists()
    assert not (services.runs / "new").exists()
    assert services.progress("long")["state"] in ("queued", "running")
    assert "Stopped long" in as_lead(services, "stop")


def test_a_leads_key_cannot_pose_as_a_site(services):
    kits, state = services.folder / "kits", services.folder / "state/posing"
    posing = with_key_of(kits / "chair/lead.key", kits / "site-1", "site.key")
    data = services.folder / "data/site-1"
    assert fedprompt("site", kits / "chair", "--data", data, "--state", state).returncode == 2
    services.kill("site-1")
    wait_until(lambda: api.status(kit=services.kit)["sites"]["site-1"] == "offline")
    shutil.rmtree(kits / "site-1")
    posing.rename(kits / "site-1")
    services.start("site-1", "", "--state", state)
    wait_until(lambda: "refuses the key of site-1" in services.log("site-1"))
    assert api.status(kit=services.kit)["sites"]["site-1"] == "offline"
