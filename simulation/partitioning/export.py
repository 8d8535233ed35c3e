"""Writes a simulation's partition out as one data folder for each site, for rehearsals."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from fedprompt.common.errors import InputError
from fedprompt.simulation.partitioning.partition import SiteParts

_STAGING = ".partial"


def export_sites(sites: Mapping[str, SiteParts], out: Path, if_missing: bool) -> list[str]:
    """Returns the sites written. Each holds PNG files under `train/`, `validation/` and `test/`."""
    for label in {s.label for parts in sites.values() for part in parts.values() for s in part}:
        if label.startswith(".") or "/" in label or "\\" in label:
            raise InputError(f"The class {label!r} cannot be the name of a folder.")
    taken = [name for name in sites if any((out / name).glob("[!.]*"))]
    if taken and not if_missing:
        raise InputError(f"{out / taken[0]} is not empty. Choose another --out.")
    wanted = [name for name in sites if name not in taken]
    for name in wanted:
        # Staged inside the site's folder, which may be a mount point and so cannot be replaced.
        staging = out / name / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        for part, samples in sites[name].items():
            # Numbered in the order of their names, which the order of training follows from.
            for number, sample in enumerate(sorted(samples, key=lambda sample: sample.name)):
                (staging / part / sample.label).mkdir(parents=True, exist_ok=True)
                sample.decode().save(staging / part / sample.label / f"{number:07}.png")
        for folder in list(staging.iterdir()):
            folder.rename(out / name / folder.name)
        staging.rmdir()
    return wanted
