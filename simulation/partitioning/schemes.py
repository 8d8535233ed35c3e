"""Which sites a simulation has, and what share of each class goes to each."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedprompt.client.data.dataset import Dataset, Sample
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import is_folder_name
from fedprompt.common.seeding import generator
from fedprompt.common.settings.data import PartitionSettings

_DEFAULT_CLIENTS = 8
# Each counts or holds back the images of one class, which would change the other findings' too.
_NEED_ONE_CLASS = (
    "shots",
    "imbalance",
    "max_class_train_images",
    "max_class_evaluation_images",
    "novel_classes",
)


def choose_scheme(dataset: Dataset, settings: PartitionSettings) -> tuple[str, int, list[str]]:
    """The scheme and the number of sites, given what the data brings, and a note on the choice."""
    own = sorted({sample.site for sample in dataset.samples} - {""})
    scheme = settings.scheme
    if scheme == "auto":
        scheme = "natural" if len(own) > 1 and settings.clients in (None, len(own)) else "dirichlet"
    if scheme != "natural":
        clients = settings.clients or _DEFAULT_CLIENTS
        note = (
            f"The table's {len(own)} sites are ignored. The data is divided among {clients} "
            f"clients by the scheme {scheme}."
        )
        return scheme, clients, [note] if len(own) > 1 else []
    if not own:
        raise InputError("partition.scheme is 'natural', but the data has no site column.")
    if settings.clients not in (None, len(own)):
        raise InputError(
            f"The table has {len(own)} sites, not {settings.clients}. Drop --clients, or choose "
            "another partition.scheme than 'natural'."
        )
    if homeless := [sample.name for sample in dataset.samples if not sample.site]:
        raise InputError(
            f"The table gives no site for {listing(homeless, 3)}. Fill it in, or set "
            "data.site_column=none."
        )
    return scheme, len(own), [f"The data names its own sites: {listing(own, 10)}."]


def site_folders(dataset: Dataset) -> dict[str, str]:
    """For each of the data's sites, a name that is safe for a folder on any system."""
    folders: dict[str, str] = {}
    taken = set()
    for site in sorted({sample.site for sample in dataset.samples}):
        safe = "".join(c if is_folder_name(f"a{c}") else "-" for c in site)[:50].strip(" .-")
        name = stem = f"site-{safe}" if safe.isdigit() else safe or "site"
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}-{number}"
        taken.add(name.casefold())
        folders[site] = name
    return folders


def class_shares(
    scheme: str, clients: int, alpha: float, trainable: list[bool], seed: int
) -> NDArray[np.float64]:
    """(classes, sites): how each class is shared out. Only 0 keeps a site from holding a class."""
    random, shape = generator(seed, "shares"), (len(trainable), clients)
    if scheme == "iid":
        return np.ones(shape)
    if scheme == "dirichlet":
        return random.dirichlet([alpha] * clients, len(trainable)) + 1e-12
    if sum(trainable) < clients:
        raise InputError(
            f"{clients} clients cannot have disjoint classes: the data has "
            f"{sum(trainable)}. Lower --clients or choose another partition.scheme."
        )
    shares = np.zeros(shape)
    order = sorted(random.permutation(len(trainable)), key=lambda label: not trainable[label])
    shares[order, np.arange(len(order)) % clients] = 1
    return shares


def require_fit_for_findings(settings: PartitionSettings) -> None:
    usual = PartitionSettings()
    unfit = [key for key in _NEED_ONE_CLASS if getattr(settings, key) != getattr(usual, key)]
    if unfit := unfit + ['scheme = "disjoint"'] * (settings.scheme == "disjoint"):
        raise InputError(
            f'partition.{unfit[0]} needs one class an image, and task = "multi-label" has several. '
            "The schemes natural, iid and dirichlet work, and so does partition.max_train_images."
        )


def stratify(dataset: Dataset) -> tuple[int, Callable[[Sample], int]]:
    """The number of strata that are shared out among the sites, and an image's stratum.

    That is its class, or its rarest finding. Images without a finding have the last one.
    """
    if not dataset.multi_label:
        numbers = {name: number for number, name in enumerate(dataset.classes)}
        return len(numbers), lambda sample: numbers[sample.label]
    counts = Counter(name for sample in dataset.samples for name in sample.findings)
    ranks = {name: rank for rank, name in enumerate(sorted(counts, key=lambda n: (counts[n], n)))}
    return len(ranks) + 1, lambda sample: min(map(ranks.__getitem__, sample.findings), default=-1)
