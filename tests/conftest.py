import gc
import os
import tarfile
from functools import cache
from pathlib import Path

import open_clip.factory
import pytest
import torch
from hypothesis import settings

import fedprompt.common  # noqa: F401  (switches off outside calls before any test imports Flower)
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.pull import pull
from fedprompt.common import own_process
from fedprompt.common.settings.study import BackboneSettings
from packages import install_the_example
from pictures import write_class_folders
from records import edited, enlarged, troubled
from sites import keep_sizes_exact, seed_the_noise
from studies import PAPERS, Federation

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A stray call must fail, and not start a Ray that asks the outside where it is.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

REAL_DATA = Path(os.environ.get("FEDPROMPT_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


def pytest_collection_finish():
    """Or every full collection of garbage would search all the libraries' objects."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_tokenizer():
    """Tests load `tiny` hundreds of times, and CLIP's vocabulary takes longer than its weights."""
    with pytest.MonkeyPatch.context() as patch:
        tokenizer = cache(open_clip.factory.SimpleTokenizer)
        patch.setattr(open_clip.factory, "SimpleTokenizer", tokenizer)
        yield


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test reads or fills the developer's own backbones and cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDPROMPT_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny(private_home):
    return Backbone.from_folder(pull("tiny"), BackboneSettings(model="tiny"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Four classes that `tiny` can learn, under train/ and test/."""
    root = tmp_path_factory.mktemp("pictures")
    write_class_folders(root / "train", 30, seed=1)
    write_class_folders(root / "test", 10, seed=2)
    return root


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpacks an archive of third-party data, which is not part of the repository."""

    def unpack(name):
        archive = REAL_DATA / f"{name}.tar.gz"
        if not archive.exists():
            pytest.skip(f"{archive.name} is not in the folder that FEDPROMPT_TEST_DATA names")
        folder = tmp_path_factory.getbasetemp() / "real-data"
        if not (folder / name).exists():
            with tarfile.open(archive) as packed:
                packed.extractall(folder, filter="data")
        return folder / name

    return unpack


@pytest.fixture(scope="session")
def example_package(tmp_path_factory):
    """The folder that `examples/fedprox` is installed in."""
    return install_the_example(tmp_path_factory.mktemp("example"))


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
    """A real one: two sites decline, and the others send rounded scores and are always clipped."""
    settings = {"partition.policy": "strict", "privacy.epsilon": 8, "robust.max_norm": 1e-4}
    with pytest.MonkeyPatch.context() as patch:
        seed_the_noise(patch)
        keep_sizes_exact(patch)
        out = tmp_path_factory.mktemp("protected") / "strict"
        return Federation(out, pictures, "fedmap", settings).run().folder.path


@pytest.fixture(scope="session")
def large_run(runs, tmp_path_factory):
    target = tmp_path_factory.mktemp("large") / "large"
    return edited(runs / "capt", target, enlarged(site_count=500, class_count=100, round_count=60))


@pytest.fixture(autouse=True)
def usual_garbage_collection():
    """A command that a test runs in this process collects garbage rarely, as if it were its own."""
    threshold = gc.get_threshold()
    yield
    gc.callbacks[:] = [each for each in gc.callbacks if each.__module__ != own_process.__name__]
    gc.set_threshold(*threshold)


@pytest.fixture(autouse=True)
def seeded_noise():
    with pytest.MonkeyPatch.context() as patch:
        seed_the_noise(patch)
        yield


@pytest.fixture
def true_size(monkeypatch):
    """The noise on a private site's size comes out as 0, so that no small site declines by it."""
    keep_sizes_exact(monkeypatch)
