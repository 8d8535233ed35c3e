"""How a running study tells a display what it is doing."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The schema imports SciPy, which `--help` should not wait for.
    from fedprompt.common.settings.study import Study

# Hears how many images are done, and of how many.
Advanced = Callable[[int, int], None]


class Observer:
    """Ignores everything; override what you want to hear. Calls may come from any thread."""

    def note(self, text: str) -> None:
        """Something that the user should know about this run."""

    def working(self, task: str, done: int = 0, total: int = 0) -> None:
        """The current step, with how many sites have answered where that applies."""

    def advanced(self, task: str, done: int, total: int) -> None:
        """How many of its images a task in this process has been through."""

    def sites_at_work(self, states: Sequence[str]) -> None:
        """How far each simulated site is that has been busy for a while."""

    def waiting(self, task: str, sites: Sequence[str], seconds_left: float) -> None:
        """The real sites that the current step still waits for, and for how long it will."""

    def started(self, study: "Study", rounds_completed: int) -> None:
        """The sites are there, and rounds are about to begin."""

    def round_finished(self, record: dict[str, Any]) -> None:
        """The round's line of `rounds.jsonl`, once it is on disk."""

    def run_ended(self, run: str, problem: str | None, runs_left: int) -> None:
        """One of a comparison's runs, as `METHOD/seed-0`, and why it failed if it did."""
