"""Explains the words on a data steward's pages: a study's description, and the audit record."""

import re
from collections.abc import Iterable

# Each term, the pattern that finds it in a text, and its meaning.
_TERMS = (
    ("Site", r"sites?", "The program that runs at a hospital, next to its images."),
    ("Coordinator", "coordinator", "The consortium's server, which combines what the sites send."),
    ("Lead", "leads?", "A person who submits studies to the coordinator."),
    ("Policy", "policy", "This hospital's own rules on what may leave. No study can change them."),
    ("Class", "class(es)?", "One of the answers that the model can give, such as a diagnosis."),
    ("Label", "labels?", "The class that the hospital's data gives to an image."),
    ("Case", "cases?", "What one label belongs to: an image, a scan of many slices, or a patient."),
    (
        "Training, validation and test images",
        "(training|validation|test|held-out) (images?|patients?)",
        "The three parts of a site's patients. The model learns from the first. It is checked on "
        "the second during the study, and scored on the third at the end. The last two are called "
        "held-out.",
    ),
    ("Backbone", "backbones?", "A published image model. A study does not change it."),
    ("Features", "features?", "The list of numbers by which the backbone describes one image."),
    (
        "Prompts",
        "prompts?",
        "The numbers that a study trains. They adapt the backbone to the study's classes.",
    ),
    (
        "Round, update",
        "rounds?|updates?",
        "In a round, each site trains the prompts on its own images and sends them back. What it "
        "sends is its update.",
    ),
    (
        "Weights",
        "weights",
        "A list of numbers for each class. The model compares an image's features with it.",
    ),
    ("Loss", "loss(es)?", "One number for how wrong the model is."),
    (
        "Score",
        "scores?",
        "A number for how well the model does, such as its share of right answers.",
    ),
    (
        "Histogram",
        "histograms?|bins?",
        "How many cases fall into each of several ranges, which are called bins.",
    ),
    ("Confidence interval", "intervals?", "The range in which the true score is likely to lie."),
    (
        "Calibration",
        r"calibrat\w+",
        "A correction that makes the model's probabilities match how often it is right.",
    ),
    (
        "Masked",
        r"mask\w*",
        "Scrambled with random numbers that cancel out only in the total of all sites. This is "
        "also called secure aggregation.",
    ),
    (
        "Noise",
        "noised?|differential privacy",
        "Random amounts that are added to a number and do not cancel out, so that no one patient "
        "shows in it. This is called differential privacy.",
    ),
    (
        "Epsilon (ε) and delta (δ)",
        "epsilon|delta|ε|δ",
        "Epsilon is the limit that differential privacy puts on what can be learned about one "
        "patient. Lower is safer. Delta is a very small allowance for that limit to fail.",
    ),
    (
        "Digest, hash",
        "digest|hash",
        "A short code that is computed from some data. If the data changes, so does the code.",
    ),
)

# What an audit says has left, without its leading "masked", "exact" or "noised". Programs read
# those names from `audit --json`, so they stay short and stay as they are.
_CONTENTS = {
    "a key for masking": "A public key, from which the sites make their masks. It is not computed "
    "from the images.",
    "numbers of patients, cases, images and skipped files": "How much data the site has, and how "
    "many of its files cannot be used.",
    "shares of the images' kinds, sizes and brightness": "Rounded percentages, such as how many "
    "of the patients have CT images.",
    "which classes the site has": "Yes or no for each class that a survey named, and how many "
    "labels and images match none of them.",
    "the number of labels": "How many different labels the data has, without their names.",
    "which backbones and device the site has": "Which backbones of the survey's list are "
    "installed, whether there is a graphics card, and how fast the machine is.",
    "two labels that look swapped": "Two of the study's classes that the model mostly takes for "
    "each other at this site.",
    "first prompts": "The prompts before any training. They are not computed from the images.",
    "trained prompts": "The prompts, and any weights for each class, after a round of training on "
    "this site's images.",
    "number of training images": "How many images the site trains on.",
    "number of training patients": "How many patients the site trains on.",
    "label counts": "How many of the training images or patients have each class.",
    "sums of features": "The images' features, added up for each class or over all images.",
    "sums of products of features": "Each feature times each other feature, added up over the "
    "images. Without noise, this can show whether a certain image was among them.",
    "mean and variance of each feature": "Sums that give each feature's average, and how much it "
    "differs from image to image.",
    "summed validation losses": "The total loss of each of a few trial models on the validation "
    "images. The coordinator keeps the best model.",
    "training loss": "The average loss during a round of training.",
    "diagnostics": "A few numbers by which the method tells how its training is going.",
    "group scores": "Which of its groups of prompts the site sent, and how alike they are to the "
    "shared ones. An added method may send other such lists of numbers.",
    "confusion counts": "How often each true class got each answer from the model.",
    "scores without counts": "This site's own scores, without the counts of right and wrong "
    "answers behind them.",
    "scores of models without this site and of it alone": "The scores, on this site's test images, "
    "of a model made from the other sites' data and of a model made from this site's.",
    "class counts of held-out images": "How many validation or test images and patients have each "
    "class.",
    "losses for calibration": "The total loss on the validation images under each of many trial "
    "calibrations. The coordinator keeps the best one.",
    "sums that tell familiar images": "Sums that describe what the validation images typically "
    "look like. With them the model can warn of an image that is unlike the study's.",
    "histograms of scores": "For each class, how many cases got a low, a middle or a high "
    "probability from the model, in many narrow bins.",
    "subgroup counts": "Those histograms for groups of patients, such as by sex and age.",
    "moments for intervals": "Sums of how much the results differ from patient to patient. The "
    "confidence intervals are computed from them.",
    "each class's cases by stated risk": "How often a class was present, by the probability that "
    "the model gave it. This checks the calibration.",
    "the site's own clinical scores": "This site's own scores on its test images, with their "
    "confidence intervals and numbers of patients. They can be by class and by group of patients.",
}


def explain_terms(texts: Iterable[str]) -> dict[str, str]:
    """The terms that `texts` use, each with its meaning. The meanings' own terms are among them."""
    text, found = " ".join(texts), dict[str, str]()
    while more := {
        term: meaning
        for term, pattern, meaning in _TERMS
        if term not in found and re.search(rf"\b({pattern})\b", text, re.IGNORECASE)
    }:
        found |= more
        text = " ".join(more.values())
    return {term: found[term] for term, *_ in _TERMS if term in found}


def explain_content(what: str) -> str:
    """The meaning of a key of `StudyAudit.contents`."""
    return _CONTENTS[re.sub("^(masked )?(exact |noised )?", "", what)]
