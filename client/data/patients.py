"""Who is one patient: the data's ids, told apart by site and joined by identical pixels."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import AT_SITE, split_unit
from fedprompt.common.errors import listing


def separate_sites(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """Makes an id that several sites use a different patient at each. Also gives a note on that."""
    first_site: dict[str, str] = {}
    shared = {
        s.group
        for s in samples
        if s.group and s.site and first_site.setdefault(s.group, s.site) != s.site
    }
    if not shared:
        return samples, []
    note = (
        f"{len(shared)} ids occur at several sites, and are taken for different patients: "
        f"{listing(sorted(shared), 3)}. If the sites share their ids, --set data.site_column=none."
    )
    return [
        _regroup(s, f"{s.group}{AT_SITE}{s.site}") if s.group in shared else s for s in samples
    ], [note]


def join_copies(samples: list[Sample], copies: Iterable[Sequence[Sample]]) -> list[Sample]:
    """Makes one patient of all who share an image. Each of `copies` has the same pixels."""
    parent: dict[str, str] = {}

    def root(unit: str) -> str:
        while parent.setdefault(unit, unit) != unit:
            parent[unit] = parent[parent[unit]]
            unit = parent[unit]
        return unit

    for same in copies:
        # The units of named patients sort first, so a joined patient keeps one of their ids.
        first, *others = sorted({root(split_unit(sample)) for sample in same})
        parent.update(dict.fromkeys(others, first))
    if not parent:
        return samples
    ids = {split_unit(s): s.group or s.name for s in samples if split_unit(s) in parent}
    return [_regroup(s, ids[root(split_unit(s))]) if split_unit(s) in ids else s for s in samples]


def listed_unit(sample: Sample) -> str:
    """The patient as the data names them, with their site, or else the image's name."""
    return f"{sample.site}\0{sample.listed_id}" if sample.listed_id else sample.name


def identifying_digests(samples: Sequence[Sample], digests: Iterable[bytes]) -> list[str]:
    """Each image's digest in hex, or "" if several patients have it, as they may a blank one."""
    found, owners = [digest.hex() for digest in digests], defaultdict(set)
    for sample, digest in zip(samples, found, strict=True):
        owners[digest].add(split_unit(sample))
    return [digest if len(owners[digest]) == 1 else "" for digest in found]


def without_patients(samples: Iterable[Sample], units: Container[str]) -> list[Sample]:
    """The samples whose `split_unit` is none of `units`."""
    return [sample for sample in samples if split_unit(sample) not in units]


def _regroup(sample: Sample, group: str) -> Sample:
    return replace(sample, group=group, renamed_from=sample.listed_id)
