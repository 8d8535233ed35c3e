"""A class's anchor: the normalised mean of the frozen text features of its descriptions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.model.backbone import Backbone
from fedprompt.common.errors import InputError
from fedprompt.common.language.codebook import Codebook

_COINCIDING = 0.98


def class_anchors(backbone: Backbone, codebook: Codebook | None, classes: Sequence[str]) -> Tensor:
    descriptions = codebook.descriptions if codebook else {}
    anchors = []
    for name in classes:
        if name not in descriptions:
            raise InputError(f"The codebook has no entry for {name!r}.")
        subject = f"A description of the class {name!r}"
        anchors.append(backbone.frozen_text(descriptions[name], subject).mean(0))
    return normalize(torch.stack(anchors))


def coinciding(backbone: Backbone, codebook: Codebook) -> list[str]:
    """A sentence for each pair of classes that can hardly be told apart, the closest first."""
    classes = list(codebook.descriptions)
    anchors = class_anchors(backbone, codebook, classes)
    cosines = (anchors @ anchors.T).triu(1)
    pairs = [(float(cosines[a, b]), a, b) for a, b in (cosines > _COINCIDING).nonzero().tolist()]
    return [
        f"The anchors of {classes[a]!r} and {classes[b]!r} nearly coincide (cosine {cosine:.3f}). "
        "Describe what sets them apart."
        for cosine, a, b in sorted(pairs, reverse=True)
    ]
