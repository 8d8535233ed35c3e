"""Installed backbones, each a folder that its library loads with no network, and published ones."""

import hashlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError, first_line
from fedprompt.common.files import storage

MANIFEST = "fedprompt.json"
CONFIG = "open_clip_config.json"
WEIGHTS = "open_clip_model.safetensors"
# That of transformers, and that of timm.
HUB_CONFIG = "config.json"
# Of all that a backbone needs besides its weights.
TEXT_SUFFIXES = (".json", ".txt", ".model")
LOCAL_DIR = "local-dir:"


def home() -> Path:
    """Where backbones and cached frozen results are kept."""
    if chosen := os.environ.get("FEDPROMPT_HOME"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedprompt"


def frozen_folder(state: Path | None = None) -> Path:
    """The cache of frozen results: a site's own in its `state`, or that of simulations."""
    return (state or home()) / "frozen"


def stored_folder(name: str) -> Path:
    readable = re.sub(r"[^A-Za-z0-9.-]+", "-", name)[-60:].strip("-.")
    return home() / "backbones" / f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def find(name: str) -> Path | None:
    """The folder to load `name` from. A user's own folder is read where it lies."""
    if name.startswith(LOCAL_DIR) and Path(name.removeprefix(LOCAL_DIR)).is_dir():
        return Path(name.removeprefix(LOCAL_DIR))
    folder = stored_folder(name)
    if not folder.is_dir():
        return None
    storage.read_json(folder / MANIFEST, migrations.BACKBONE)
    return folder


def installed() -> dict[str, Path]:
    """The folder of each installed backbone, by its name."""
    manifests = (home() / "backbones").glob(f"[!.]*/{MANIFEST}")
    return dict(
        sorted(
            (storage.read_json(path, migrations.BACKBONE)["name"], path.parent)
            for path in manifests
        )
    )


@contextmanager
def staging() -> Iterator[Path]:
    """An empty folder beside the installed ones, removed unless `install` has taken it."""
    parent = home() / "backbones"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".staging-", dir=parent))
    except OSError as error:
        raise InputError(
            f"Cannot write to {parent}: {first_line(error)}. Set FEDPROMPT_HOME to another folder."
        ) from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def install(name: str, staged: Path) -> Path:
    """Puts a finished folder in place in one step, so that no reader sees half of it."""
    checksums = {path.name: storage.file_checksum(path) for path in staged.glob("*.safetensors")}
    manifest = {"name": name, "checksums": checksums}
    storage.write_json(staged / MANIFEST, manifest, migrations.BACKBONE)
    for path in staged.iterdir():  # safetensors writes files that only their owner can read.
        path.chmod(0o644)
    staged.chmod(0o755)
    target = stored_folder(name)
    try:
        staged.rename(target)
    except OSError:
        if not target.is_dir():  # Otherwise another process has just installed the same.
            raise
    return target


def require_undamaged(name: str, folder: Path) -> None:
    """Checks the weights that `install` stored. Release 0.2.0 noted no checksums."""
    if folder != stored_folder(name):
        return
    checksums = storage.read_json(folder / MANIFEST, migrations.BACKBONE).get("checksums", {})
    for file, promised in checksums.items():
        if storage.file_checksum(folder / file) != promised:
            raise DamagedError(
                f"{file} is damaged: it does not match its checksum. Remove the folder, and pull "
                "or import the backbone again"
            )


def weight_bytes(folder: Path) -> int:
    """The size of one format's weights. A folder may hold several, each perhaps in shards."""
    sizes: Counter[str] = Counter()
    for file in folder.iterdir():
        sizes[file.suffix] += file.stat().st_size
    return max(sizes.values(), default=0)


class Published(NamedTuple):
    """A published medical backbone. A licence can change, so its model card has the last word."""

    name: str  # as `backbone.model` takes it
    modality: str
    licence: str
    has_text: bool
    is_gated: bool


PUBLISHED = (
    Published(
        "hf:google/medsiglip-448",
        "chest X-ray, CT, MRI, dermatology, ophthalmology, histopathology",
        "Health AI Developer Foundations terms of use",
        has_text=True,
        is_gated=True,
    ),
    Published(
        "hf-hub:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224",
        "figures of biomedical articles",
        "MIT",
        has_text=True,
        is_gated=False,
    ),
    Published("hf:flaviagiammarino/pubmed-clip-vit-base-patch32", "radiology", "MIT", True, False),
    Published("hf:microsoft/rad-dino", "chest X-ray", "MIT", False, False),
    Published("hf:vinid/plip", "histopathology", "see its card", True, False),
    Published("hf:owkin/phikon", "histopathology", "Owkin non-commercial", False, False),
    Published("hf:owkin/phikon-v2", "histopathology", "Owkin non-commercial", False, False),
    Published("timm:hf-hub:MahmoodLab/UNI", "histopathology", "CC-BY-NC-ND-4.0", False, True),
    Published("timm:hf-hub:MahmoodLab/UNI2-h", "histopathology", "CC-BY-NC-ND-4.0", False, True),
    Published("timm:hf-hub:paige-ai/Virchow", "histopathology", "Apache-2.0", False, True),
    Published("timm:hf-hub:paige-ai/Virchow2", "histopathology", "CC-BY-NC-ND-4.0", False, True),
    Published("timm:hf-hub:bioptimus/H-optimus-0", "histopathology", "Apache-2.0", False, True),
)
