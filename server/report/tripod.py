"""Which of TRIPOD+AI's items a report supplies, and where. The topics are in our own words."""

from typing import NamedTuple

from fedprompt.server.history import History, Record


class Item(NamedTuple):
    numbers: str
    topic: str
    # The id and the title of the report's section. Without one, the authors must supply it.
    section: str = ""
    where: str = ""


_FLOW, _CLINICAL = ("flow", "From export to test"), ("clinical", "Clinical scores")
_METHOD, _REPEAT = ("method", "What the method did"), ("repeat", "To repeat this study")
_GROUPS, _CLASSES = ("subgroups", "Sites and subgroups"), ("classes", "Class by class")


def items(history: History, scores: Record | None) -> list[Item]:
    """An item is the authors' wherever this study has nothing on it."""
    trained, task = not history.study.given_model, history.study.prediction_task
    method, clinical = _METHOD * trained, _CLINICAL * bool(scores)
    has_sites, has_groups = (bool(scores and scores[key]) for key in ("sites", "subgroups"))
    has_classes = bool(history.summary and history.summary["per_class"])
    return [
        Item("1 to 4", "Title, abstract, background and aims"),
        Item("5, 6", "Where and when the images were taken, and who was eligible"),
        Item("7, 9a, 12b", "The input, and how it was prepared", *_REPEAT),
        Item("8", "What the labels mean, who gave them, and whether blinded"),
        Item("9b, 9c", "How and by whom the images were taken"),
        Item("10", "Why this many patients"),
        Item("11", "Missing labels and unusable images", *_FLOW * bool(history.info.images)),
        Item("12a", "How the data was divided", *_FLOW),
        Item("12c", "The kind of model, and how it was built", *method),
        Item("12d, 23b", "Differences between sites", *_GROUPS * has_sites),
        Item("12e", "The measures and plots used", *clinical),
        Item("12f, 24", "Any updating of the model after its evaluation"),
        Item("12g, 22", "The model in full: its settings, and its file for export", *_REPEAT),
        Item("13", "Unequal classes (prior_weight) and recalibration", *_REPEAT),
        Item("14", "Fairness: what was done about it"),
        Item("15", "What the model gives, and any threshold", *clinical),
        Item("16, 20b, 20c", "The patients' characteristics, and how the data sets differ"),
        Item(
            "17 to 19", "Ethics, funding, interests, registration, sharing, patients' involvement"
        ),
        Item("20a", "The flow of images through the study", *_FLOW),
        Item(
            "21",
            "How many images of each class",
            *(_CLASSES * has_classes if task.main_score == "accuracy" else clinical),
        ),
        Item("23a", "Scores with intervals", *clinical),
        Item("23a", "Scores in subgroups", *_GROUPS * has_groups),
        Item("25 to 27", "Interpretation, limits, and use in care"),
    ]
