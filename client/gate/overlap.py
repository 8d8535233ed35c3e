"""Holds one query against the site's earlier releases, and against those of its peers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import get_args

import numpy as np

from fedprompt.client.data.dataset import Sample
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.releases import Release, image_ids, set_digest
from fedprompt.client.learners.base import Learner
from fedprompt.client.site import Parts, Site
from fedprompt.common.errors import listing
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import COORDINATOR_SETTINGS, Disclosure, Query
from fedprompt.common.queries.greeting import HelloQuery, KeyQuery
from fedprompt.common.queries.sums import SumQuery
from fedprompt.common.queries.training import TrainQuery
from fedprompt.common.wire.masking import FEWEST_SITES, Secret
from fedprompt.common.wire.messages import HELD_OUT, HeldOut

# A stored approval holds for the very words of its warnings. To reword one would void it.
_ONLY_COUNTS = (
    "This concerns its counts of held-out images. Until someone approves, the study goes on with "
    "this site's rounded scores. Declining takes the site out of the study."
)


@dataclass(frozen=True)
class Overlap:
    """A simulated site without a policy keeps no record, and so has no conflicts."""

    site: Site
    learner: Learner
    query: Query
    arrays: Arrays
    every: Sequence[Sample]
    parts: Parts
    # The images whose features the study sums, unless it sums none or its noise is trusted.
    summed: Sequence[Sample] | None

    @property
    def part(self) -> HeldOut | None:
        """The held-out images that the query is about, if any."""
        return getattr(self.query, "part", None)

    def conflicts(self) -> list[str]:
        if not self.site.has_policy:
            return []
        is_masked, releases = self.query.study.secure_aggregation, [self._replies, self._features]
        if is_masked:
            releases += map(self._counts, HELD_OUT)
        found = [
            t for each in filter(None, releases) for t in each.conflicts() + self._uncovered(each)
        ]
        if not is_masked and self.query.roster and self.part:
            counts = self._counts(self.part)
            found += [f"{t} {_ONLY_COUNTS}" for t in counts.conflicts() + self._uncovered(counts)]
        return list(dict.fromkeys(found))

    def hides_a_peer(self) -> bool:
        """Whether another site relies on this one's counts staying masked."""
        plain = (replace(self._counts(part), query=self._unmasked) for part in HELD_OUT)
        return self.site.has_policy and any(each.conflicts() for each in plain)

    def projections_conflict(self) -> bool:
        if not self.site.has_policy:
            return False
        return bool(self._projections.conflicts() or self._uncovered(self._projections))

    @cached_property
    def exposed(self) -> tuple[Secret, ...]:
        """What the coordinator already has of these images."""
        releases = [self._replies, replace(self._replies, secret="features")]
        releases += map(self._counts, [self.part] if self.part else HELD_OUT)
        found = (each.secret for each in releases if self.site.has_policy and each.is_exposed())
        return tuple(dict.fromkeys(found))

    def needs_cover(self) -> tuple[Secret, ...]:
        """What the site lets out only under masks. An approval is for a study as it was shown."""
        policy = self.site.policy
        demands = policy.masking or bool(policy.roster)
        relies = {
            "replies": policy.approval,
            "features": policy.approval,
            "counts": not policy.allows_exact_counts,
        }
        return tuple(
            secret
            for secret in get_args(Secret)
            if demands
            or (relies[secret] and secret not in self.exposed)
            or (secret == "features" and policy.feature_sums == "masked")
        )

    def record(self, disclosed: Collection[Disclosure]) -> None:
        query = self.query
        is_greeting = isinstance(query, HelloQuery | KeyQuery)
        if not self.site.has_policy or (query.roster and is_greeting and not query.masking):
            return
        self._replies.record()
        if self._features and not is_greeting:
            self._features.record()
        if Disclosure.PROJECTED_FEATURES in disclosed:
            self._projections.record()
        if self.part and {Disclosure.CONFUSION_COUNTS, Disclosure.HISTOGRAMS} & {*disclosed}:
            self._counts(self.part).record()

    def _uncovered(self, release: Release) -> list[str]:
        """A masked total hides nothing from one who knows the other sites' shares of it."""
        attempt, name = release.query.masking, self.site.name
        if not attempt or release.secret not in self.needs_cover():
            return []
        known = [s for s, o in attempt.offers.items() if s != name and release.secret in o.exposed]
        totals = [list(attempt.offers), attempt.givers("counts"), attempt.givers("histograms")]
        if all(len({*sites} - {*known}) >= FEWEST_SITES for sites in totals if name in sites):
            return []
        return [
            f"The coordinator already has answers about the same images from {listing(known, 100)}."
            " It can subtract them from this study's totals, and so see this site's own."
        ]

    @cached_property
    def _replies(self) -> Release:
        query = self.query if self.query.study.secure_aggregation else self._unmasked
        return Release(self.site.state_folder, query, self.every)

    @cached_property
    def _unmasked(self) -> Query:
        return self.query.model_copy(update={"roster": None, "masking": None})

    def _counts(self, part: HeldOut) -> Release:
        return Release(self.site.state_folder, self.query, self.parts.get(part, ()), "counts")

    @cached_property
    def _features(self) -> Release | None:
        """A greeting has it too, so that a site declines before the work begins."""
        query, learner = self.query, self.learner
        if self.summed is None:
            return None
        has_weights = query.study.spec.trains and disclosure.has_class_weights(learner)
        is_update = has_weights and isinstance(query, TrainQuery)
        if not is_update and not isinstance(query, HelloQuery | SumQuery):
            return None
        members = learner.task.members(learner.task.encode_targets(self.summed))
        shape = dict(self._shape(members, has_weights))
        if count := query.study.fold_count:
            folds = np.array([case.fold for case in self.summed], int)[:, None]
            members = np.hstack([members & (folds == fold) for fold in range(count)])
        return Release(self.site.state_folder, query, self.summed, "features", members, shape)

    def _shape(self, members: np.ndarray, has_weights: bool) -> Iterator[tuple[str, object]]:
        """All that decides how much of each image a sum holds, besides which images it holds."""
        study, query = self.query.study, self.query
        yield "window", study.data.window  # It changes DICOM images, and no others.
        yield "cases", self._case_shape(self.summed or ())
        own = study.method_settings.model_dump(mode="json") if study.method_settings else {}
        if has_weights:
            unbound = {*COORDINATOR_SETTINGS, "name", "rounds", "sites", "validation_period"}
            # Masks change who sees a sum, and the prior is added after training.
            unbound |= {"secure_aggregation", "personal_prior"}
            settings = study.model_dump(mode="json", exclude=unbound, exclude_defaults=True)
            yield "training", [settings, query.codebook.descriptions if query.codebook else {}]
        elif study.spec.sums_features:
            recipe = [own.get("layers"), own.get("views")]
            yield f"features of {self.learner.backbone.feature_id}", recipe
        if isinstance(query, SumQuery) and query.kind == "moments":
            weights, summed = self.arrays.get("class_weights"), self.summed or ()
            if weights is not None and weights.shape == members.shape[1:]:
                held = members.any(0)
                shares = (weights[held] / (weights[held].max() or 1)).round(6).tolist()
                groups = [set_digest(image_ids(compress(summed, own))) for own in members.T[held]]
                yield "products", sorted(zip(groups, shares, strict=True))

    def _case_shape(self, cases: Sequence[Sample]) -> object:
        """Another cap, or other cases of the same files, can change just one patient's share."""
        data = self.query.study.data
        groups = sorted(set_digest(image_ids([case])) for case in cases if case.images)
        return [data.case_images, data.tile_microns, groups] if groups else None

    @cached_property
    def _projections(self) -> Release:
        """Without copies of training images, which would make a study overlap with itself."""
        validation, study = self.parts["validation"], self.query.study
        trained = {*image_ids(self.parts["train"]).tolist()}
        own = [case for case in validation if not trained.issuperset(image_ids([case]).tolist())]
        shape = {"window": study.data.window, "cases": self._case_shape(own)}
        return Release(self.site.state_folder, self.query, own, "features", None, shape)
