"""Writes a simulation's partition out as one data folder for each site, for rehearsals."""

import csv
import shutil
from collections.abc import Mapping
from pathlib import Path

from fedprompt.client.data.cohort import SiteParts
from fedprompt.common.errors import InputError

_STAGING = ".partial"


def export_sites(sites: Mapping[str, SiteParts], out: Path, if_missing: bool) -> list[str]:
    """Returns the sites written. Each holds PNG files under `train/`, `validation/` and `test/`.

    They lie in class folders, or with several findings an image, have rows in `labels.csv`.
    """
    every = [sample for parts in sites.values() for part in parts.values() for sample in part]
    findings = sorted({name for sample in every for name in sample.findings + sample.unknown})
    for label in set() if findings else {sample.label for sample in every}:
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
        rows: list[list[object]] = [["image", "split", *findings]]
        for part, samples in sites[name].items():
            # Numbered in the order of their names, which the order of training follows from.
            for number, sample in enumerate(sorted(samples, key=lambda sample: sample.name)):
                file = Path(part, "" if findings else sample.label, f"{number:07}.png")
                (staging / file).parent.mkdir(parents=True, exist_ok=True)
                sample.decode().save(staging / file)
                cells = (-1 if f in sample.unknown else int(f in sample.findings) for f in findings)
                rows.append([file.as_posix(), part, *cells])
        if findings:
            with (staging / "labels.csv").open("w", encoding="utf-8", newline="") as table:
                csv.writer(table).writerows(rows)
        for entry in list(staging.iterdir()):
            entry.rename(out / name / entry.name)
        staging.rmdir()
    return wanted
