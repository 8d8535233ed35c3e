from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.dataset import Dataset, Sample
from fedprompt.common.errors import InputError
from fedprompt.common.settings.loading import resolve
from fedprompt.common.wire.messages import PARTS
from fedprompt.simulation.partitioning.partition import partition


def dealt(sizes, seed=0, given_test=0, **settings):
    classes = tuple(f"class {number}" for number in range(len(sizes)))
    samples = [
        Sample(None, f"{name}/{index}", name, "test" if index >= size else None)
        for name, size in zip(classes, sizes, strict=True)
        for index in range(size + given_test)
    ]
    study = resolve({"seed": seed} | {f"partition.{key}": v for key, v in settings.items()})
    return partition(Dataset(classes, samples), study)


def counts(sites, part, classes):
    held = [Counter(sample.label for sample in parts[part]) for parts in sites.values()]
    return np.array([[site[f"class {c}"] for c in range(classes)] for site in held])


@given(
    sizes=st.lists(st.integers(12, 60), min_size=2, max_size=6),
    clients=st.integers(1, 8),
    alpha=st.sampled_from([0.001, 0.5, 100]),
    seed=st.integers(0, 99),
)
def test_each_image_is_dealt_once_and_each_site_has_three_parts(sizes, clients, alpha, seed):
    sites = dealt(sizes, seed, clients=clients, alpha=alpha)
    names = [s.name for parts in sites.values() for part in PARTS for s in parts[part]]
    assert len(names) == len(set(names)) == sum(sizes)
    assert len(sites) == clients
    assert all(parts[part] for parts in sites.values() for part in PARTS)


def test_the_seed_decides():
    assert dealt([50, 50], 1) == dealt([50, 50], 1) != dealt([50, 50], 2)


def test_iid_is_even_and_a_small_alpha_is_not():
    assert np.ptp(counts(dealt([400] * 5, scheme="iid"), "train", 5), axis=0).max() <= 1
    sites = dealt([400] * 5, alpha=0.05)
    train, test = counts(sites, "train", 5), counts(sites, "test", 5)
    assert (train.max(0) / train.sum(0)).mean() > 0.6
    assert np.corrcoef(train.ravel(), test.ravel())[0, 1] > 0.97


def test_disjoint_classes_with_k_shots():
    sites = dealt([40] * 6, scheme="disjoint", clients=3, shots=4)
    train = counts(sites, "train", 6)
    assert sorted(train.ravel()) == [0] * 12 + [4] * 6
    assert (train > 0).sum(0).tolist() == [1] * 6
    assert ((counts(sites, "test", 6) > 0) == (train > 0)).all()


def test_a_long_tail_falls_exponentially_and_the_test_part_stays_balanced():
    sites = dealt([1000] * 3, given_test=20, imbalance=100)
    assert counts(sites, "train", 3).sum(0).tolist() == pytest.approx([900, 90, 9], rel=0.03)
    assert counts(sites, "test", 3).sum(0).tolist() == [20, 20, 20]


def test_caps():
    sites = dealt([400] * 4, scheme="iid", max_train_images=12, max_evaluation_images=8)
    assert {tuple(len(parts[part]) for part in PARTS) for parts in sites.values()} == {(12, 8, 8)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"clients": 50}, "more clients than images"), ({"scheme": "disjoint"}, "disjoint classes")],
)
def test_too_many_clients(settings, message):
    with pytest.raises(InputError, match=message):
        dealt([20, 20], **settings)


def hospitals(names, seed=0, **settings):
    """Each has 6 patients of each of 2 classes, with 3 images a patient."""
    samples = [
        Sample(None, f"{site}/{n}", "ab"[n // 3 % 2], group=f"{site}/{n // 3}", site=site)
        for site in names
        for n in range(36)
    ]
    study = resolve({"seed": seed} | {f"partition.{key}": v for key, v in settings.items()})
    return partition(Dataset(("a", "b"), samples), study)


@given(st.integers(0, 999), st.sampled_from([None, 2, 5, 8]), st.sampled_from([0.01, 1]))
def test_a_patient_is_at_one_site_in_one_part_and_every_site_has_three(seed, clients, alpha):
    sites = hospitals("xyz", seed, clients=clients, alpha=alpha)
    places = [(s.group, name, p) for name, held in sites.items() for p in PARTS for s in held[p]]
    assert (len(sites), len(places), len(set(places))) == (clients or 3, 108, 36)
    assert all(parts[part] for parts in sites.values() for part in PARTS)


def test_a_site_column_gives_the_sites_and_safe_names():
    sites = hospitals(["../St. Anna", "0", "a/b", "a:b"])
    held = {name: {s.site for p in PARTS for s in parts[p]} for name, parts in sites.items()}
    assert held == {"St. Anna": {"../St. Anna"}, "site-0": {"0"}, "a-b": {"a/b"}, "a-b-2": {"a:b"}}
    assert list(hospitals("xy", scheme="iid", clients=2)) == ["site-1", "site-2"]


@pytest.mark.parametrize(
    ("names", "message"),
    [("xyz", "has 3 sites, not 2"), ([""], "no site column"), (["x", "y", ""], "gives no site")],
)
def test_natural_sites_that_cannot_be_had(names, message):
    with pytest.raises(InputError, match=message):
        hospitals(names, scheme="natural", clients=2)


def test_a_split_seed_holds_out_the_same_images_under_every_seed():
    def held(part, seed):
        caps = {"max_class_train_images": 20, "max_class_evaluation_images": 3}
        sites = dealt([100, 100], seed, clients=2, split_seed=7, **caps)
        return {sample.name for parts in sites.values() for sample in parts[part]}

    assert [held(part, 0) == held(part, 1) for part in PARTS] == [False, True, True]
    assert [len(held(part, 0)) for part in PARTS] == [40, 6, 6]


def test_a_cap_on_the_classes_keeps_the_long_tail():
    sites = dealt([300] * 3, clients=2, imbalance=25, max_class_train_images=50)
    assert sorted(counts(sites, "train", 3).sum(0)) == [2, 10, 50]
