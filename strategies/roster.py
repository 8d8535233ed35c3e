"""The sites of a study. They are known by name: Flower's node ids are random."""

from dataclasses import dataclass, field
from typing import Any

from fedprompt.common.seeding import generator


@dataclass
class Member:
    # Empty where the site withholds them.
    label_counts: tuple[int, ...]
    train_images: int
    accepted_round: int = 0
    epsilon: float | None = None
    # Whether it took part in the study that made the given model.
    made_model: bool = False

    def has_spent(self, epsilon: float | None) -> None:
        """A stored reply may tell of less than the site has spent since."""
        if epsilon is not None:
            self.epsilon = max(epsilon, self.epsilon or 0)


@dataclass
class Roster:
    members: dict[str, Member] = field(default_factory=dict)
    fingerprint: str | None = None
    # The members that are connected. It is not saved: a resumed study greets its sites again.
    nodes: dict[str, int] = field(default_factory=dict)
    # Of the connected members: those that give no exact counts without masks, and each one's key.
    guarded: set[str] = field(default_factory=set)
    keys: dict[str, str | None] = field(default_factory=dict)
    # Whether a site has said that its epsilon is for one image, as under release 0.2.0.
    has_epsilon_by_image: bool = False
    # Whether some site's counts are of cases of several images.
    has_cases: bool = False
    # All that a masked study knows of its members' training images.
    total_images: int | None = None
    total_counts: list[int] | None = None

    def admit(self, site: str, node: int, label_counts: tuple[int, ...], images: int = 0) -> None:
        images = images or sum(label_counts)
        member = self.members.setdefault(site, Member(label_counts, images))
        member.label_counts, member.train_images = label_counts, images
        self.nodes[site] = node

    def shuffled(self, seed: int, *purpose: str | int) -> list[str]:
        """The connected sites, in an order that depends on nothing but their names and the seed."""
        names = sorted(self.nodes)
        return [names[index] for index in generator(seed, *purpose).permutation(len(names))]

    def class_totals(self) -> list[int] | None:
        """`None` if a site withholds its counts: the others' would pass for the whole."""
        if self.total_images is not None:
            return self.total_counts
        counts = [member.label_counts for member in self.members.values()]
        return [sum(column) for column in zip(*counts, strict=True)] if all(counts) else None

    def images(self) -> int:
        return self.total_images or sum(member.train_images for member in self.members.values())

    def epsilon(self) -> float | None:
        spent = (member.epsilon for member in self.members.values())
        return max((epsilon for epsilon in spent if epsilon is not None), default=None)

    def state(self) -> dict[str, Any]:
        members = {site: vars(member) for site, member in sorted(self.members.items())}
        totals = [self.total_images, self.total_counts]
        return {"fingerprint": self.fingerprint, "members": members, "totals": totals}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Roster":
        members = {
            site: Member(
                tuple(member["label_counts"]),
                member.get("train_images", sum(member["label_counts"])),
                member["accepted_round"],
                member.get("epsilon"),
                member.get("made_model", False),
            )
            for site, member in state["members"].items()
        }
        images, counts = state.get("totals", (None, None))
        return cls(members, state["fingerprint"], total_images=images, total_counts=counts)
