"""What a masked sum adds to the messages: a roster for the study, and keys for each attempt."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

FEWEST_SITES, MOST_SITES = 3, 100
# A masked reply has this tensor too. Each site puts in a 1, so the total tells if all masks met.
CHECK = "check"

SiteName = Annotated[str, Field(min_length=1, max_length=80)]
# As OpenSSH writes it.
PublicKey = Annotated[str, Field(max_length=400)]
Roster = Annotated[dict[SiteName, PublicKey], Field(max_length=MOST_SITES)]
AttemptId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Topic = Literal["counts", "histograms"]
# What masks can hide of a site: its replies as such, its sums of features, and its exact counts of
# held-out images.
Secret = Literal["replies", "features", "counts"]


class Offer(BaseModel):
    """A site's X25519 key for one attempt, signed with its key in the roster."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    key: str = Field(pattern=r"^[0-9a-f]{64}$")
    # What its policy keeps out of any sum, so that the others know how many they would hide among.
    withholds: tuple[Topic, ...] = Field(max_length=2)
    # What its policy lets out only under masks, which the others then must not lift.
    needs_cover: tuple[Secret, ...] = Field(default=(), max_length=3)
    # What the coordinator already has of these images, and so could subtract from a total.
    exposed: tuple[Secret, ...] = Field(default=(), max_length=3)
    signature: str = Field(pattern=r"^([0-9a-f]{2}){0,200}$")

    def signed_text(self, study_id: str, roster: Mapping[str, str], attempt: str) -> bytes:
        parts: list[object] = [study_id, roster_digest(roster), attempt, self.key, self.withholds]
        parts += [self.needs_cover, self.exposed]
        return json.dumps(["fedprompt masking offer 2", *parts]).encode()


class Attempt(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    id: AttemptId
    offers: dict[SiteName, Offer] = Field(max_length=MOST_SITES)

    def givers(self, topic: Topic) -> list[str]:
        """The sites whose counts of that kind are in the sum: enough to hide among, or none."""
        sites = [site for site, offer in self.offers.items() if topic not in offer.withholds]
        return sites if len(sites) >= FEWEST_SITES else []


def roster_digest(roster: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(roster.items())).encode()).hexdigest()
