import os
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import fedprompt.common  # noqa: F401  (switches off outside calls before any test imports Flower)
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.pull import pull
from fedprompt.common.settings.study import BackboneSettings
from packages import install_the_example
from pictures import write_class_folders

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A stray call must fail, and not start a Ray that asks the outside where it is.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

REAL_DATA = Path(os.environ.get("FEDPROMPT_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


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
