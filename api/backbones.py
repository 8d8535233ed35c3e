"""Installing backbones, and clearing what was cached from them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedprompt.client.deployment.state import SiteState
from fedprompt.client.model import store
from fedprompt.common.errors import InputError
from fedprompt.common.settings.loading import backbone_name
from fedprompt.common.settings.study import BackboneSettings


def pull(
    backbone: str | None = None,
    *,
    export_to: str | Path | None = None,
    import_from: str | Path | None = None,
) -> str:
    """Installs a backbone, from its source or from an exported file, and returns its name."""
    from fedprompt.client.model import archive
    from fedprompt.client.model.backbone import Backbone
    from fedprompt.client.model.pull import pull as install

    name = backbone_name(backbone) if backbone else None
    if import_from is not None:
        name = archive.import_backbone(Path(import_from), name)
    if not name:
        raise InputError("Name a backbone to pull, or a file to --import.")
    folder = install(name)
    Backbone.from_folder(folder, BackboneSettings(model=name, corrections=True)).verify()
    if export_to is not None:
        archive.export_backbone(name, folder, Path(export_to))
    return name


@dataclass(frozen=True)
class InstalledBackbone:
    name: str
    bytes: int
    # At its own image size. They are `None` if it does not load, and `problem` then says why.
    fingerprint: str | None = None
    image_size: int | None = None
    takes_prompts: bool | None = None
    has_text: bool | None = None
    problem: str | None = None


def list_backbones() -> list[InstalledBackbone]:
    """Those installed. Each is loaded, so that its fingerprint is that of its files as they are."""
    from fedprompt.client.model.backbone import Backbone

    found = []
    for name, folder in store.installed().items():
        size = sum(path.stat().st_size for path in folder.iterdir())
        try:
            own = Backbone.from_folder(folder, BackboneSettings(model=name))
        except InputError as error:
            found.append(InstalledBackbone(name, size, problem=str(error)))
            continue
        facts = (own.fingerprint, own.image_size, own.takes_prompts, own.has_text)
        found.append(InstalledBackbone(name, size, *facts))
        del own  # Before the next one is loaded.
    return found


def clear_cache(state: str | Path | None = None) -> int:
    """Deletes a site's frozen results, or else the simulations', and returns their bytes.

    A study that is running carries on, and caches anew what it needs.
    """
    folder = None if state is None else Path(state)
    if folder is not None:
        SiteState(folder).name()  # It refuses any other folder.
    deleted = 0
    for entry in store.frozen_folder(folder).glob("*"):
        with suppress(FileNotFoundError):
            size = entry.stat().st_size
            entry.unlink()
            deleted += size
    return deleted
