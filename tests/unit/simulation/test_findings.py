from collections import Counter

import numpy as np
import pytest

from fedprompt.common.errors import InputError
from fedprompt.common.settings.loading import resolve
from fedprompt.common.wire.messages import PARTS
from fedprompt.simulation.partitioning.assignment import assign_sites, export_sites
from layouts import read, table


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Only three of its 60 patients have the rare finding."""
    random, patients = np.random.default_rng(0), np.arange(120) // 2
    columns = {
        "patient": patients + 1,
        "site": patients % 2,
        "common": random.integers(-1, 2, 120),
        "rare": (patients % 20 == 0).astype(int),
    }
    return read(table(tmp_path_factory.mktemp("findings"), **columns), multi_label=True)


def dealt(dataset, seed=0, **settings):
    return assign_sites(
        resolve({"seed": seed} | {f"partition.{k}": v for k, v in settings.items()}), dataset
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scheme", ["natural", "iid", "dirichlet"])
def test_patients_stay_together_and_a_rare_finding_is_in_every_part(dataset, scheme, seed):
    sites = dealt(dataset, seed, scheme=scheme, clients=2).sites
    held = [(s, site, part) for site in sites for part in PARTS for s in sites[site][part]]
    assert (len(held), len({(s.group, site, part) for s, site, part in held})) == (120, 60)
    assert {part for s, _, part in held if "rare" in s.findings} == set(PARTS)


@pytest.mark.parametrize(
    "settings",
    [{"scheme": "disjoint"}, {"shots": 2}, {"imbalance": 10}, {"novel_classes": "half"}],
)
def test_what_needs_one_class_an_image_is_refused(dataset, settings):
    with pytest.raises(InputError, match=f"partition.{next(iter(settings))}.* needs one class"):
        dealt(dataset, **settings)


def test_exported_sites_read_back(dataset, tmp_path):
    sites = dealt(dataset).sites
    for name in export_sites(sites, tmp_path, if_missing=False):
        samples = read(tmp_path / name / "labels.csv", multi_label=True).samples
        expected = Counter((s.label, part) for part in PARTS for s in sites[name][part])
        assert Counter((s.label, s.part) for s in samples) == expected
