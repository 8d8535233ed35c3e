"""Asks the sites for sums of their features, and measures the classes' anchors from them."""

from dataclasses import dataclass

import numpy as np

from fedprompt.common import migrations
from fedprompt.common.errors import RunError, listing
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.queries.sums import SumKind, SumQuery, SumReply
from fedprompt.common.statistics import short_gram
from fedprompt.common.statistics.discriminant import ClassMeans
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.server.collect import Collected, collect
from fedprompt.server.session import Session, TooFewSitesError
from fedprompt.strategies.screening import Refusal, RefusedError, SiteReply

# Private features are clipped at this share of their usual distance from the centre.
_CLIPPING = 0.7
_ACTIVITIES: dict[SumKind, str] = {"losses": "choosing the shrinkage", "mean": "summing the mean"}


@dataclass(frozen=True)
class Sums:
    found: Collected[SumReply]
    totals: dict[str, Real]
    # The deviation of all sites' noise on each of the totals, and 0 without privacy.
    noise: dict[str, Real | float]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.found.opened[0].reply.widths


@dataclass(frozen=True)
class Frame:
    """A private study's features are counted from `centre`, in units of `radius`."""

    centre: Real
    radius: float
    counts: Real

    def arrays(self) -> Arrays:
        return {"centre": self.centre.astype(np.float32), "radius": np.full(1, self.radius, "f")}


def measure_anchors(session: Session) -> None:
    """The phase that adds measured anchors to the study's codebook, before any training."""
    codebook = session.info.codebook or Codebook(descriptions={})
    if codebook.measured:
        return
    frame = private_frame(session) if session.study.is_private else None
    sums = collect_sums(session, "classes", frame.arrays() if frame else {})
    anchors, centre = session.study.prediction_task.anchors(class_means(session, sums))
    if frame:
        anchors, centre = anchors / frame.radius, frame.centre + frame.radius * centre
    if lacking := [f"{s} ({why})" for s, why in session.left_out(sums.found.refused).items()]:
        session.note(f"The anchors were measured without {listing(sorted(lacking))}.")
    session.amend(codebook=codebook.with_measured(np.vstack([anchors, centre])))


def collect_sums(session: Session, kind: SumKind, given: Arrays, fold: int | None = None) -> Sums:
    """Of a wide Gram matrix the sites first send the spread, and are then asked again."""
    first = _ask(session, kind, given, fold)
    if kind != "moments" or "gram" in first.totals:
        return first
    scales = short_gram.choose_scales(first.totals)
    sums = _ask(session, kind, given | {"scales": scales}, fold, list(first.found.messages))
    sums.found.refused |= first.found.refused
    try:
        sums.totals["gram"] = short_gram.decode(sums.found.sums["gram"], sums.totals, scales)
    except OverflowError as error:
        raise RunError(
            "A site's images changed between its two answers. Resume the study to ask again."
        ) from error
    return sums


def _ask(
    session: Session, kind: SumKind, given: Arrays, fold: int | None, sites: list[str] | None = None
) -> Sums:
    """There is no later round, so a site that drops out is waited for once."""
    study, query = session.study, SumQuery(**session.heading(), kind=kind, fold=fold)
    needed = 0 if kind == "losses" else study.min_sites

    def check(each: SiteReply[SumReply]) -> None:
        if study.is_private and each.reply.noise_multiplier is None:
            raise RefusedError(Refusal.NOT_PRIVATE)
        if needed and not each.is_masked and each.reply.examples == 0 and fold is None:
            raise RefusedError(Refusal.NO_SAMPLES)

    activity = _ACTIVITIES.get(kind, "summing features")
    activity += "" if fold is None else f" of fold {fold + 1}"
    found = collect(
        session,
        activity,
        query,
        given,
        sites=sites,
        needed=needed,
        check=check,
        waits_for_lost=True,
    )
    if len(found.messages) < needed:
        raise TooFewSitesError(
            f"{len(found.messages)} sites sent sums of features, and the study needs {needed}.",
            session.left_out(found.refused),
        )
    noise: dict[str, Real | float] = dict.fromkeys(found.sums, 0.0)
    if study.is_private:
        multiplier = np.linalg.norm([each.noise_multiplier for each in found.replies.values()])
        noise = {name: multiplier * each for name, each in query.sensitivities(given).items()}
    return Sums(found, found.totals, noise)


def class_means(session: Session, sums: Sums) -> ClassMeans:
    classes = ClassMeans.of(
        sums.totals["counts"], sums.totals["sums"], np.ravel(sums.noise["sums"])
    )
    named = zip(session.study.classes, classes.present, strict=False)
    absent = [name for name, is_present in named if not is_present]
    why = (
        "Either no site has such images, or each has fewer patients of the class than its "
        "policy's min_summed_class."
    )
    if session.study.is_private:
        why = (
            "Either no site has such images, or they are so few that the privacy noise has "
            "hidden them."
        )
    if classes.present.sum() < 2:
        raise RunError(
            f"The sites' sums hold fewer than two classes. They lack {listing(absent)}. {why}"
        )
    if absent:
        session.note(f"The sums hold no image of {listing(absent)}. {why}")
    return classes


def _patients(session: Session, mean: Sums) -> float:
    if session.info.earlier_rosters:  # The roster's number may be that of the first sites.
        return max(1, session.study.prediction_task.total_count(mean.totals["counts"]))
    return sum(reply.examples for reply in mean.found.replies.values()) or session.roster.images()


def private_frame(session: Session) -> Frame:
    """It is kept, since sites would have to pay again for sums around another centre."""
    path = session.folder.path / "mean.safetensors"
    if not path.exists():
        mean = collect_sums(session, "mean", {})
        patients = _patients(session, mean)
        centre = mean.totals["sum"] / patients
        # Features have unit length, and noise has both lengthened the centre and moved it off.
        error = len(centre) * (mean.noise["sum"] / patients) ** 2
        radius = _CLIPPING * np.sqrt(np.maximum(1 - centre @ centre + 2 * error, 1e-3))
        arrays = {"centre": centre.astype("f"), "counts": mean.totals["counts"].astype("f")}
        header = {"radius": float(np.float32(radius))}
        storage.write_tensors(path, arrays, header, migrations.FEATURE_TOTALS)
    stored, header = storage.read_tensors(path, migrations.FEATURE_TOTALS)
    return Frame(stored["centre"].astype(float), header["radius"], stored["counts"].astype(float))
