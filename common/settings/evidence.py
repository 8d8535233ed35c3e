"""How a study calibrates its model and breaks down its scores."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from fedprompt.common.settings.section import Section, Text
from fedprompt.common.statistics.evidence.subgroups import MOST_SUBGROUPS, Subgroup, parse_subgroups


class EvidenceSettings(Section):
    calibrate: bool = False
    """[Calibrates](docs/guides/evidence.md#calibration) the model's probabilities on the validation
    images. It cannot be switched on under differential privacy.
    """
    subgroups: Annotated[tuple[Text, ...], Field(max_length=MOST_SUBGROUPS)] | Literal["auto"] = ()
    """The columns by which scores are [broken down](docs/guides/evidence.md#subgroups). `auto`
    means sex and age in a simulation, and none in a real study.
    """
    flag: Text | None = None
    """The class for which to choose an [operating
    point](docs/guides/evidence.md#an-operating-point), the probability above which a case is
    flagged.
    """
    sensitivity: float = Field(default=0.95, gt=0, le=1)
    """The share of the cases of the class `evidence.flag` that the operating point should flag."""

    @field_validator("subgroups", mode="before")
    @classmethod
    def _none_as_empty(cls, value: object) -> object:
        return () if value in (None, "none", "", ["none"], [""]) else value

    @property
    def groups(self) -> tuple[Subgroup, ...]:
        """The parsed subgroups. "auto" needs data, so at a coordinator it means none."""
        return () if self.subgroups == "auto" else parse_subgroups(self.subgroups)
