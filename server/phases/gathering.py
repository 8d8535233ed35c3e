"""Asks the sites for sums of their features."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedprompt.common import migrations
from fedprompt.common.errors import RunError, listing
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics.discriminant import ClassMeans
from fedprompt.common.statistics.feature_sums import PRIVATE_COUNT_LENGTH, SumKind, sent_shapes
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import SumReply, SumRequest
from fedprompt.server.phases.adding import Gathered, add_up
from fedprompt.server.session import Session, TooFewSitesError
from fedprompt.strategies.screening import Refusal, RefusedError

# Private features are clipped at this share of their usual distance from the centre.
_CLIPPING = 0.7
_TASKS: dict[SumKind, str] = {"losses": "choosing the shrinkage", "mean": "summing the mean"}


class Sums(Gathered[SumReply]):
    @property
    def widths(self) -> tuple[int, ...]:
        return next(iter(self.replies.values())).widths

    @property
    def noise(self) -> float:
        """The deviation of all sites' noise on a sum to which an image adds a length of 1."""
        variance = sum((reply.noise_multiplier or 0) ** 2 for reply in self.replies.values())
        return float(np.sqrt(variance / (1 - PRIVATE_COUNT_LENGTH**2)))


@dataclass(frozen=True)
class Frame:
    """A private study's features are counted from `centre`, in units of `radius`."""

    centre: Real
    radius: float
    counts: Real

    def arrays(self) -> Arrays:
        return {
            "centre": self.centre.astype(np.float32),
            "radius": np.array([self.radius], np.float32),
        }


def gather(session: Session, kind: SumKind, arrays: Arrays, needed: int | None = None) -> Sums:
    """There is no later round, so a site that falls silent is waited for once more."""
    study, handshake, gathered = session.study, session.handshake, Sums()
    needed = study.min_sites if needed is None else needed

    request = SumRequest(**session.heading(), kind=kind)
    screen = partial(_screen, session, kind, len(arrays.get("bias", ())), [])

    def silent() -> set[str]:
        answered = {site for site, why in gathered.refused.items() if why != Refusal.NO_REPLY}
        return session.roster.members.keys() - answered - gathered.replies.keys()

    def ask() -> bool:
        task = _TASKS.get(kind, "summing features")
        if sites := silent():
            add_up(session, task, sites, request, arrays, SumReply, screen, gathered)
        return len(gathered.replies) >= needed

    handshake.greet_new_nodes()
    ask()
    if lost := silent().intersection(handshake.absent()):
        handshake.wait_for(lost, study.join_timeout)
    handshake.greet_new_nodes()
    attempts = handshake.attempts(study.round_timeout, lambda: bool(handshake.absent()))
    if not ask() and not any(ask() for _ in attempts):
        raise TooFewSitesError(
            f"{len(gathered.replies)} sites sent sums of features, and the study needs {needed}.",
            session.left_out(gathered.refused),
        )
    return gathered


def class_means(session: Session, gathered: Sums, noise: Real | float) -> ClassMeans:
    """`noise` is that on each class's sums."""
    classes = ClassMeans.of(gathered["counts"], gathered["sums"], noise)
    named = zip(session.study.classes, classes.present, strict=False)
    absent = [name for name, is_present in named if not is_present]
    why = "No site trains on it, or on more patients than its policy's min_summed_class."
    if session.study.is_private:
        why = "No site trains on it, or the noise has hidden it."
    if classes.present.sum() < 2:
        raise RunError(f"The sites' sums hold fewer than two classes: not {listing(absent)}. {why}")
    if absent:
        session.note(f"The sums hold no image of {listing(absent)}. {why}")
    return classes


def private_frame(session: Session) -> Frame:
    """It is kept, since sites would have to pay again for sums around another centre."""
    path = session.folder.path / "mean.safetensors"
    if not path.exists():
        mean = gather(session, "mean", {})
        images = sum(reply.examples for reply in mean.replies.values()) or session.roster.images()
        centre = mean["sum"] / images
        # Features have unit length, and noise has both lengthened the centre and moved it off.
        stray = len(centre) * (mean.noise / images) ** 2
        radius = _CLIPPING * np.sqrt(np.maximum(1 - centre @ centre + 2 * stray, 1e-3))
        stored = {"centre": centre.astype(np.float32), "counts": mean["counts"].astype(np.float32)}
        storage.write_tensors(
            path, stored, {"radius": float(np.float32(radius))}, migrations.FEATURE_TOTALS
        )
    stored, header = storage.read_tensors(path, migrations.FEATURE_TOTALS)
    centre, counts = (stored[name].astype(np.float64) for name in ("centre", "counts"))
    return Frame(centre, header["radius"], counts)


def _screen(
    session: Session,
    kind: SumKind,
    candidates: int,
    widths: list[int],
    site: str,
    reply: SumReply,
    arrays: Arrays,
) -> None:
    """`widths` are the first good reply's. The coordinator has no backbone to tell them."""
    if session.study.is_private:
        if reply.epsilon is None or reply.noise_multiplier is None:
            raise RefusedError(Refusal.NOT_PRIVATE)
        session.roster.members[site].has_spent(reply.epsilon)
    if reply.kind != kind:
        raise RefusedError(Refusal.STALE)
    if reply.fingerprint != session.roster.fingerprint:
        raise RefusedError(Refusal.WRONG_BACKBONE)
    if reply.examples == 0 and kind != "losses" and not session.study.secure_aggregation:
        raise RefusedError(Refusal.NO_SAMPLES)
    expected = sent_shapes(
        kind, session.study.prediction_task.groups, sum(widths or reply.widths), candidates
    )
    if {name: array.shape for name, array in arrays.items()} != expected:
        raise RefusedError(Refusal.WRONG_SHAPE)
    widths[:] = widths or reply.widths
