import pytest

from records import edited, enlarged, troubled
from sites import seed_the_noise
from studies import PAPERS, Federation


@pytest.fixture(scope="session")
def runs(tmp_path_factory, pictures):
    """A real run of each method, and each once more with trouble edited in. Only to be read."""
    root = tmp_path_factory.mktemp("runs")
    for method in PAPERS:
        Federation(root / method, pictures, method, {"name": "colours"}).run()
        edited(root / method, root / "troubled" / method, troubled)
    return root


@pytest.fixture(scope="session")
def strict_run(tmp_path_factory, pictures):
    """A real one: two sites decline, and the others send no counts and are always clipped."""
    settings = {"partition.policy": "strict", "privacy.epsilon": 8, "robust.max_norm": 1e-4}
    with pytest.MonkeyPatch.context() as patch:
        seed_the_noise(patch)
        out = tmp_path_factory.mktemp("protected") / "strict"
        return Federation(out, pictures, "fedmap", settings).run().folder.path


@pytest.fixture(scope="session")
def large_run(runs, tmp_path_factory):
    target = tmp_path_factory.mktemp("large") / "large"
    return edited(runs / "capt", target, enlarged(site_count=500, class_count=100, round_count=60))
