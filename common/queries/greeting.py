"""The queries that come before any work: who a site is, how much it has, and its key for masks."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.queries.base import Disclosure, Layout, Query, Tensors, all_disclosing
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import AttemptId, Offer, PublicKey, SiteName
from fedprompt.common.wire.messages import Body, Count, Digest, HeldOut, PrivacyUnit, Spent


class Hello(Body):
    site: SiteName
    fingerprint: Digest
    classes: tuple[str, ...]
    # Under privacy this and a reply's `examples` are the noised number of training patients.
    train_images: Count = 0
    # Noised under privacy, and `None` where they are withheld.
    label_counts: tuple[Count, ...] | None = None
    # The rounds of this study that the site has a snapshot of.
    rounds_kept: tuple[Count, ...] = ()
    epsilon: Spent | None = None
    privacy_unit: PrivacyUnit | None = None
    # Whether it gives exact counts of held-out images without masks, and its key for masking them.
    exact_counts: bool = True
    public_key: PublicKey | None = None
    # Whether it took part in the given model's study, and so leaves out the patients of that one.
    made_model: bool = False
    # Whether its counts are of cases of several images. A private study is not told.
    has_cases: bool = False


class HelloQuery(Query):
    # The coordinator has no backbone, so a site derives the model of round 0 from the seed.
    send_first_prompts: bool = False
    # Only for a site that waits for approval, to show there.
    invited: tuple[SiteName, ...] = Field(default=(), max_length=1000)

    reply_type = Hello
    is_maskable = False

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return {
            **dict.fromkeys(("site", "fingerprint", "classes", "rounds_kept"), Disclosure.METADATA),
            **dict.fromkeys(("exact_counts", "public_key"), Disclosure.METADATA),
            **dict.fromkeys(("train_images", "label_counts"), Disclosure.COUNTS),
            **dict.fromkeys(("made_model", "has_cases"), Disclosure.METADATA),
            **dict.fromkeys(("epsilon", "privacy_unit"), Disclosure.EPSILON),
        }

    def reply_tensors(self, layout: Layout) -> Tensors:
        return all_disclosing(layout.model, Disclosure.METADATA) if self.send_first_prompts else {}


class CountQuery(HelloQuery):
    """The greeting once more under masks, for the totals of the counts that it had to withhold."""

    is_maskable = True

    def summands(self, site: str, reply: Hello, arrays: Arrays) -> dict[str, Real]:
        """The number of images, whether the classes' counts are lacking, and those counts."""
        is_given = self.study.needs_label_counts or self.masking is None
        is_given |= self.masking is not None and site in self.masking.givers("counts")
        counts = reply.label_counts if is_given else None
        row = [reply.train_images, counts is None, *(counts or [0] * len(reply.classes))]
        return {"counts": np.array(row, float)}

    def summand_shapes(self, layout: Layout) -> Shapes:
        return {"counts": (2 + len(self.study.classes),)}


class KeyReply(Body):
    offer: Offer


class KeyQuery(Query):
    attempt: AttemptId
    # Whose counts are to be masked, if any.
    part: HeldOut | None = None

    reply_type = KeyReply
    is_maskable = False

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return {"offer": Disclosure.METADATA}
