"""How a study's images are read, split and dealt out."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedprompt.common.language.names import normalize_label
from fedprompt.common.settings.section import (
    ENTRIES,
    REAL,
    Cap,
    Pairs,
    Positive,
    Section,
    Seed,
    Sites,
    Text,
    dashed,
)

PUBLIC = "public:"
# These describe one machine's files, so they never travel with a study.
LOCAL_KEYS = (
    *("image_column", "label_column", "group_column", "site_column", "split_column"),
    *("sheet", "image_folder", "max_skipped_share", "encoding"),
    *("blank_label", "held_out", "keep_all_images", "series", "pixel_microns", "pacs"),
)
# Any other value of `data.case` is the name of a table's column.
CASE_WORDS = ("auto", "file", "series", "patient")
# They draw a simulation's split. A real site has its own, and ignores a study's.
SHARE_KEYS = ("data.validation_share", "data.test_share")

# In an image's path: ("folder", 2) is the second folder, ("name", 2) the name's first two pieces.
Place = tuple[str, int]
_PLACE = re.compile(r"folder:-?[1-9]\d{0,2}|name:[1-9]\d{0,2}")
_ADDRESS = re.compile(r"https?://[\w.-]+(:\d{1,5})?(/[^\s?#@]*)?")

Share = Annotated[float, Field(gt=0, lt=1)]
Window = tuple[Annotated[float, REAL], Annotated[float, Field(ge=1), REAL]]  # centre and width


class DataSettings(Section):
    path: Text | None = None
    """Where the [data](docs/guides/data.md) is."""
    validation_share: Share = 0.1
    """The share that is held out for validation, if the data has no such part. A real site [sets
    its own](docs/guides/data.md#a-real-sites-cohort), and ignores a study's.
    """
    test_share: Share = 0.2
    """The share that is held out for the final test, if the data has no such part. A real site sets
    its own, and ignores a study's.
    """
    aliases: Pairs = ()
    """Maps labels in the data to classes of the study, as in `{ mel = "melanoma" }`. A site may add
    aliases of its own.
    """
    unknown_labels: Literal["error", "skip"] = "error"
    """What to do with an image whose label is none of the classes: stop with an `error`, or `skip`
    the image. [Under differential privacy](docs/guides/differential-privacy.md#the-sites-size) a
    real site always skips it.
    """
    window: Window | None = None
    """The range of grey values to show of DICOM images and volumes, as `[centre, width]`. By
    default a single image has its file's own window, and a volume is shown over nearly its whole
    range of values.
    """
    # `None` in a study of 0.2.0: each file is one image, and of several frames the middle one.
    case: Text | None = None
    """What [one label and one prediction belong to](docs/guides/data.md#cases): a `file`, a
    `series`, a `patient`, or the rows that share a value in a table's column. A real site may
    override it. In a real study, only the site itself can name a column. With `auto`, each volume,
    slide or single image is a case, unless one row of a table stands for several of them.
    """
    case_images: int = Field(default=32, ge=1, le=256)
    """The most images of one case that the model sees, up to 256."""
    tile_microns: float = Field(default=112, ge=8, le=4096)
    """The side of one [tile of a slide](docs/tutorials/pathology.md#how-a-slide-is-read), in
    micrometres, from 8 to 4,096.
    """

    image_column: Text = "auto"
    """The table's [column](docs/guides/label-tables.md#columns) that names each image."""
    label_column: Text = "auto"
    """The column that holds the label. It can also name a [place in the image's
    path](docs/guides/data.md#structure-in-paths).
    """
    group_column: Text = "auto"
    """The column that says which patient or lesion an image belongs to. It can also name a [place
    in the image's path](docs/guides/data.md#structure-in-paths).
    """
    site_column: Text = "auto"
    """The column that says which site an image comes from. It can also name a [place in the image's
    path](docs/guides/data.md#structure-in-paths).
    """
    split_column: Text = "auto"
    """The column that says whether an image is for training, validation or the test. It can also
    name a [place in the image's path](docs/guides/data.md#structure-in-paths).
    """
    sheet: Text | None = None
    """The sheet of a workbook that holds the table. By default it is detected."""
    image_folder: Text | None = None
    """The folder that holds the table's images. By default it is detected."""
    max_skipped_share: float = Field(default=0.1, ge=0, le=1)
    """The run stops if more than this share of the images cannot be used."""
    encoding: Text | None = None
    """The text encoding of the table, such as `utf-8` or `cp1252`. By default it is detected."""
    blank_label: Text | None = None
    """The class to give to rows that have no label."""
    held_out: Pairs = ()
    """For data that is divided into numbered folds, says which are held out, as in
    `0=test,1=validation`.
    """
    keep_all_images: bool = False
    """Keeps the images that are normally left out, such as segmentation masks and localizers."""
    series: Annotated[tuple[Text, ...], ENTRIES] = ()
    """The [kinds of series](docs/tutorials/radiology.md#2-check-it) to use where a patient has
    several, or `all`.
    """
    pixel_microns: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """The size of a pixel in micrometres, for slides that do not state it."""
    pacs: Text | None = None
    """The address of [a PACS](docs/guides/pacs.md) to fetch the images from. It can be given only
    with `--set`, and not in a file.
    """

    @field_validator("pacs")
    @classmethod
    def _require_bare_address(cls, address: str | None) -> str | None:
        if address and not _ADDRESS.fullmatch(address):
            raise ValueError("it should be an address such as https://pacs.example.org/dicom-web")
        return address and address.rstrip("/")

    @field_validator("case")
    @classmethod
    def _word_in_any_case(cls, name: str | None) -> str | None:
        return name.lower() if name and name.lower() in CASE_WORDS else name

    @field_validator("series", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def case_column(self) -> str | None:
        """The table's column that `case` names, if it names one."""
        return None if self.case in CASE_WORDS else self.case

    @field_validator("encoding")
    @classmethod
    def _require_known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError) as error:
            raise ValueError("it should be an encoding, such as utf-8, cp1252 or gbk") from error
        return name

    @field_validator("held_out", mode="before")
    @classmethod
    def _parse_held_out(cls, value: Any) -> Any:
        expected = 'it should say which folds are held out, such as {0 = "test", 1 = "validation"}'
        pairs = [(fold, dashed(part)) for fold, part in as_pairs(value, expected)]
        if any(part not in ("validation", "test") for _, part in pairs):
            raise ValueError(expected)
        return pairs

    @field_validator("aliases", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        return as_pairs(value, 'it should give each label a class, such as {mel = "melanoma"}')

    @field_validator("aliases")
    @classmethod
    def _each_label_once(cls, pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        if len({normalize_label(label) for label, _ in pairs}) < len(pairs):
            raise ValueError("a label is given twice")
        return tuple(sorted(pairs))

    @field_validator("window", mode="before")
    @classmethod
    def _parse_window(cls, value: Any) -> Any:
        value = value.split(",") if isinstance(value, str) else value
        if value is not None and not _is_list(value, 2):
            raise ValueError("it should be a centre and a width, such as [40, 400]")
        return value

    @model_validator(mode="after")
    def _leaves_training_images(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share leave nothing to train on")
        return self

    def at_site(self, own: "DataSettings") -> "DataSettings":
        """A study's settings with a site's own local keys, and its aliases and its case on top.

        Only the site can name a column: the number of cases would tell of any column's values.
        """
        aliases = {normalize_label(pair[0]): pair for pair in (*self.aliases, *own.aliases)}
        local = {key: getattr(own, key) for key in ("path", *LOCAL_KEYS)}
        if self.case and (own.case not in (None, "auto") or self.case_column):
            local["case"] = own.case or "auto"
        return self.model_copy(update=local | {"aliases": tuple(sorted(aliases.values()))})

    def shareable(self) -> "DataSettings":
        """Without the keys that describe this machine's files."""
        return self.at_site(DataSettings(case=self.case))


class PartitionSettings(Section):
    clients: Sites | None = None
    """The number of sites. By default it is the number that the data names, or else 8."""
    scheme: Literal["auto", "natural", "iid", "dirichlet", "disjoint"] = "auto"
    """How the images are divided. `natural` uses the sites that the data names. `dirichlet` gives
    each site a random mix of classes, `iid` gives all sites the same mix, and `disjoint` gives each
    class to one site. `auto` is `natural` if possible, and otherwise `dirichlet`.
    """
    alpha: Positive = 0.5
    """The concentration of the Dirichlet distribution. The smaller it is, the more the sites' mixes
    differ.
    """
    shots: Cap | None = None
    """How many training images of each class a site keeps, for few-shot experiments. By default it
    keeps all.
    """
    imbalance: Annotated[float, Field(ge=1), REAL] = 1.0
    """Makes the data long-tailed. Class sizes fall exponentially, until the largest is this many
    times the smallest. The test part is left whole.
    """
    max_train_images: Cap | None = None
    """The most training images that one site keeps. By default it keeps all."""
    max_evaluation_images: Cap | None = None
    """The most validation images that one site keeps, and the most test images."""
    policy: Text | None = None
    """A [policy](docs/guides/policy-and-audit.md) for the simulated sites to enforce. They then
    keep audit logs too.
    """
    max_class_train_images: Cap | None = None
    """The most training images that are kept of one class."""
    max_class_evaluation_images: Cap | None = None
    """The most validation images that are kept of one class, and the most test images."""
    split_seed: Seed | None = None
    """The seed that decides which images are held out. Set it to keep the same split under
    different seeds. By default it is the study's `seed`.
    """
    novel_classes: Annotated[tuple[Text, ...], ENTRIES] | Literal["half"] = ()
    """Classes to [hold back from training](docs/guides/comparing.md#base-to-novel), to test the
    model on classes that it has not seen. Give their names, or `half` for the second half of the
    classes.
    """
    image_share: float = Field(default=1.0, gt=0, le=1)
    """The share of its images that each site keeps."""
    split_anew: bool = False
    """Ignores the data's own division into training, validation and test, and draws another."""


def place_in_path(column: str) -> Place | None:
    """The part of an image's path that a column setting such as `folder:2` names, if it does."""
    kind, _, number = column.lower().partition(":")
    return (kind, int(number)) if _PLACE.fullmatch(column.lower()) else None


def as_pairs(value: Any, expected: str) -> Any:
    """Parses a table, a list of pairs, or `a=b,c=d`. `expected` is the error for all else."""
    if isinstance(value, str):
        value = [pair.split("=") for pair in value.split(",")]
    elif isinstance(value, Mapping):
        value = list(value.items())
    if not _is_list(value) or not all(_is_list(pair, 2) for pair in value):
        raise ValueError(expected)
    return value


def _is_list(value: Any, length: int | None = None) -> bool:
    return isinstance(value, list | tuple) and length in (None, len(value))
