"""A masked study that goes on with other sites.

`docs/guides/secure-aggregation.md` says what that gives away.

It stays the same study, so that each site keeps its cohort, its own prompts and its privacy
account. Each site that knew the old roster asks for an approval, which nothing here can skip.
"""

import shlex
from collections.abc import Collection

from fedprompt.common.errors import InputError, listing
from fedprompt.common.wire.masking import FEWEST_SITES, MOST_SITES
from fedprompt.server.run_folder import RunFolder, RunInfo


def advice(info: RunInfo, gone: Collection[str]) -> str:
    """The command with which the study goes on without these sites."""
    rest = sorted({*(info.roster or ())} - {*gone})
    new = ["NEW_SITE"] * (FEWEST_SITES - len(rest))
    settings = ["--set", f"name={info.study.name}", "--set", f"sites={','.join(rest + new)}"]
    text = (
        f"Masking needs {FEWEST_SITES} sites, so another must take the place of any that leaves. "
    )
    return (
        f"{text * bool(new)}To go on from the last model without {listing(sorted(gone))}, which "
        f"the other hospitals must approve: fedprompt submit --kit KIT {shlex.join(settings)}"
    )


def with_roster(folder: RunFolder, info: RunInfo, roster: dict[str, str]) -> RunInfo:
    """`info`, which is the folder's own or an amended one, with those sites from now on."""
    before, study = info.roster or {}, info.study
    if roster == before:
        return info
    completed = folder.require_resumable()
    if completed == study.rounds and folder.summary():
        raise InputError(
            f"{study.name} has been scored. Scoring the same model with other sites would reveal "
            "the counts of the sites that left or joined. To continue training with the new "
            "sites, raise `rounds` too."
        )
    when = f"After round {completed}" if completed else "Before the first round"
    note = (
        f"{when} the sites changed from {listing(sorted(before), MOST_SITES)} to "
        f"{listing(sorted(roster), MOST_SITES)}."
    )
    if folder.checkpoint():
        note += (
            " The training images were not counted again: the numbers are those of the sites "
            "that began the study."
        )
    return info.model_copy(
        update={
            "study": study.model_copy(update={"sites": tuple(sorted(roster))}),
            "roster": roster,
            "earlier_rosters": (*info.earlier_rosters, tuple(sorted(before))),
            "notes": (*info.notes, note),
        }
    )
