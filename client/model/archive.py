"""Carries a backbone as one file, to a site that has no network."""

import hashlib
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.libraries import weights
from fedprompt.common import migrations
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.files import storage
from fedprompt.common.settings.study import BackboneSettings

_SUFFIXES = (*store.TEXT_SUFFIXES, ".safetensors")


def export_backbone(name: str, folder: Path, target: Path) -> None:
    """Writes the backbone in `folder` to the new zip file `target`, with a digest of each file."""
    files = sorted(
        path
        for path in folder.iterdir()
        if path.suffix in _SUFFIXES and path.name != store.MANIFEST
    )
    is_pickled = not any(path.suffix == ".safetensors" for path in files)
    if is_pickled and (folder / store.CONFIG).exists():
        raise InputError(f"To export {folder}, save its weights as {store.WEIGHTS} first.")
    if target.exists():
        raise InputError(f"{target} already exists. Choose another file for --export.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
            if is_pickled:
                files = [path for path in files if not path.name.endswith(".index.json")]
                files.append(Path(scratch) / weights.SAFE)
                weights.write_weights(weights.read_weights(folder), files[-1])
            digests = {path.name: _digest(path) for path in files}
            partial = Path(scratch) / "backbone.zip"
            with zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
                manifest = {"format": migrations.BACKBONE.version, "name": name, "files": digests}
                archive.writestr(store.MANIFEST, json.dumps(manifest))
                for path in files:
                    archive.write(path, path.name)
            partial.rename(target)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {first_line(error)}.") from error


def import_backbone(source: Path, expected_name: str | None) -> str:
    """Installs the file's backbone under the name it was exported with, and returns that."""
    with store.staging() as staged:
        try:
            name = _unpack(source, staged)
        except (OSError, KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{source} is not a whole file from `fedprompt pull --export`: {first_line(error)}."
            ) from error
        if expected_name not in (None, name):
            raise InputError(f"{source} holds the backbone {name!r}, not {expected_name!r}.")
        settings = BackboneSettings(model=name)
        arriving = Backbone.from_folder(staged, settings).fingerprint
        installed = store.find(name)
        if installed is None:
            store.install(name, staged)
        elif Backbone.from_folder(installed, settings).fingerprint != arriving:
            raise InputError(
                f"Other weights are already installed as {name!r}, and runs may depend on them. "
                f"To replace them, remove {installed} first."
            )
    return name


def _unpack(source: Path, folder: Path) -> str:
    with zipfile.ZipFile(source) as archive:
        manifest = json.loads(archive.read(store.MANIFEST))
        manifest = storage.without_version(source, manifest, migrations.BACKBONE)
        for file_name, digest in dict(manifest["files"]).items():
            path = folder / file_name
            if path.parent != folder or path.suffix not in _SUFFIXES:
                raise ValueError(f"it lists {file_name!r}")
            with archive.open(file_name) as packed, path.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
            if _digest(path) != digest:
                raise ValueError(f"{file_name} is damaged")
    return str(manifest["name"])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
