import os
from uuid import uuid4

import pytest
import torch

from fedprompt.api.backbones import clear_cache
from fedprompt.client.deployment.resources import SiteResources
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.study import ComputeSettings
from learning import samples_of
from models import load, write_clip
from studies import study


@pytest.fixture
def passes(tiny, monkeypatch):
    calls, original = [], tiny.image.frozen_pass
    monkeypatch.setattr(tiny.image, "frozen_pass", lambda x: calls.append(len(x)) or original(x))
    return calls


def encoder(backbone, folder):
    return ImageEncoder(backbone, FrozenCache(folder, 10**8))


def test_the_frozen_pass_runs_once_for_all_epochs_and_workers(tiny, pictures, tmp_path, passes):
    samples, prompts = samples_of(pictures)[:8], torch.ones(2, 2, 1, 64).cumsum(-1)
    first = encoder(tiny, tmp_path).prompted(samples, prompts, "read-only")
    other_worker = encoder(tiny, tmp_path)
    assert torch.equal(other_worker.prompted(samples, prompts, "read-only"), first)
    other_worker.features(samples)
    assert sum(passes) == 8


def test_a_result_does_not_depend_on_what_was_cached(tiny, pictures, tmp_path):
    samples = samples_of(pictures)[:11]
    cached = encoder(tiny, tmp_path)
    cached.features(samples[3::2])
    assert torch.equal(cached.features(samples), ImageEncoder(tiny).features(samples))


@pytest.mark.parametrize("end", [b"", bytes(8)], ids=["cut short", "never written"])
def test_torn_entries_are_computed_again(tiny, pictures, tmp_path, end):
    samples = samples_of(pictures)[:3]
    expected = encoder(tiny, tmp_path).features(samples)
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-8] + end)
    assert torch.equal(encoder(tiny, tmp_path).features(samples), expected)


def test_another_backbone_shares_no_entry(pictures, tmp_path):
    samples = samples_of(pictures)[:3]
    first, second = (load(write_clip(tmp_path / str(seed), seed=seed)) for seed in (0, 1))
    encoder(first, tmp_path / "cache").features(samples)
    features = encoder(second, tmp_path / "cache").features(samples)
    assert torch.equal(features, ImageEncoder(second).features(samples))


def test_only_earlier_runs_entries_make_way(tmp_path):
    value = torch.zeros(250)
    FrozenCache(tmp_path, 5800).put("old", value)
    os.utime(tmp_path / "old", (0, 0))
    cache = FrozenCache(tmp_path, 5800)
    for number in range(9):
        cache.put(f"new-{number}", value)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"new-{n}" for n in range(5)]


def test_clearing_a_sites_cache_leaves_the_rest_of_its_state(tiny, pictures, tmp_path):
    with pytest.raises(InputError, match="not a site's state folder"):
        clear_cache(tmp_path)
    (tmp_path / "site.json").write_text('{"format": 1, "name": "a"}')
    folder, samples = tmp_path / "frozen", samples_of(pictures)[:3]
    running = encoder(tiny, folder)
    expected = running.features(samples)
    assert folder.stat().st_mode & 0o777 == 0o700
    size = sum(entry.stat().st_size for entry in folder.iterdir())
    assert clear_cache(tmp_path) == size > 0
    assert {path.name for path in tmp_path.rglob("*")} == {"frozen", "site.json"}
    assert torch.equal(running.features(samples), expected)


def test_a_site_that_stays_up_gives_its_full_cache_to_the_next_study(pictures, tmp_path):
    data, compute = DataSettings(path=str(pictures)), ComputeSettings(cache_gb=2e-6)
    site, held = SiteResources(data, tmp_path, [], compute, Observer()), []
    for name, part in (("first", "train"), ("second", "test")):
        chosen = study("promptfl", {"name": name})
        query = HelloQuery(study_id=uuid4().hex, study=chosen)
        site.encoder_for(chosen).features(site.parts_for(query)[part][:12])
        held.append(set((tmp_path / "frozen").iterdir()))
        for entry in held[-1]:
            os.utime(entry, (0, 0))
    assert 0 < len(held[0]) == len(held[1]) < 12
    assert not held[0] & held[1]


def test_a_site_scores_a_given_model_in_the_precision_of_evaluate(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("fedprompt.client.model.device._has_bf16", lambda kind: True)
    monkeypatch.setattr("fedprompt.client.model.device._FEWEST_WEIGHTS_FOR_BF16", 0)
    data, usual = DataSettings(path=str(pictures)), study("vpt")
    site = SiteResources(data, tmp_path, [], ComputeSettings(), Observer())
    studies = (usual, usual.model_copy(update={"given_model": "given"}))
    mixed = [site.encoder_for(each).backbone.device.mixed_precision for each in studies]
    assert mixed == [True, False]
