"""The report's opening: what came out, and what to keep in mind, in plain sentences."""

from collections.abc import Iterator, Sequence

from fedprompt.common.errors import counted, listing
from fedprompt.common.files.model_file import is_study_id
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.masking import MOST_SITES
from fedprompt.server.history import History
from fedprompt.server.report import formatting
from fedprompt.server.report.formatting import percent
from fedprompt.server.report.results import Proportion, Results
from fedprompt.server.report.tables import SiteRow
from fedprompt.strategies.screening import DECLINED

FEW_IMAGES = 20

MEAN_OF_SITES = (
    "The sites' counts of right and wrong answers were not added up. That needs secure "
    "aggregation among at least three sites. The overall scores are the mean of each site's own "
    "rounded scores, weighted by its rounded number of images. Balanced accuracy and AUROC are "
    "means over the classes, and a site leaves out of them any class in which it has very few "
    "patients. So they can be far from the means over all classes."
)


def conclusions(results: Results, sites: Sequence[SiteRow], study: Study) -> Iterator[str]:
    scores = results.models.get("global", {})
    if (
        study.prediction_task.main_score != "accuracy"
        and scores.get("balanced_accuracy") is not None
    ):
        images = counted(scores["images"], f"{results.part} {results.unit}")
        yield (
            f"The global model judged each finding by itself, on {images}. The mean of its "
            f"sensitivities and specificities is {percent(scores['balanced_accuracy'])}."
        )
    elif study.given_model and (given := results.accuracy("global")):
        about = "roughly " if results.get("mean_of_sites") else ""
        yield (
            f"The given model named the right class for {percent(given.value)} of these sites' "
            f"{about}{counted(given.images or 0, results.unit)}. With every class weighing the "
            f"same, that is {percent(scores['balanced_accuracy'])}."
        )
    elif trained := results.accuracy("global"):
        yield from _pooled(results, trained)
    elif results.models:
        yield f"There is no pooled score: no site sent counts of {results.part} images."
    if results.without_counts:
        yield from _by_site(results, sites)
    if (auroc := results.models.get("global", {}).get("auroc")) is not None:
        low, high = results.get("intervals")["auroc"]
        scored = "of single images" if results.unit == "image" else "by case"
        if results.unit == "case" and results.clinical.get("patients") == scores["images"]:
            scored = "by patient"
        yield (
            f"The AUROC {scored}, as a mean over the classes, is {auroc:.2f} (95% interval "
            f"{low:.2f} to {high:.2f}), where 0.5 is guessing and 1 is perfect."
        )


def _by_site(results: Results, sites: Sequence[SiteRow]) -> Iterator[str]:
    own = sorted(site.accuracy.value for site in sites if site.accuracy)
    trained, untrained = (results.site_means[m].get("accuracy") for m in ("global", "zero_shot"))
    if trained is None:
        return
    lowest, highest = percent(own[0], 0), percent(own[-1], 0)
    spread = f"between {lowest} and {highest}, and {percent(trained, 0)} on average"
    yield (
        f"At the {counted(len(own), 'site')} that sent a score, the global model's accuracy was "
        f"{lowest if lowest == highest else spread}."
    )
    if untrained is not None:
        yield (
            f"Before training (zero-shot), their average was {percent(untrained, 0)}; without "
            "counts, no interval can be given."
        )


def _pooled(results: Results, trained: Proportion) -> Iterator[str]:
    untrained, lacking = results.accuracy("zero_shot"), len(results.without_counts)
    images = (
        counted(trained.images, f"{results.part} {results.unit}")
        if trained.images
        else "the images"
    )
    images = f"about {images}" if results.get("mean_of_sites") else images
    yield (
        f"The global model named the right class for {percent(trained.value)} of {images} "
        "that were held back from training."
        if not results.folds
        else f"In a {results.folds}-fold cross-validation, the right class was named for "
        f"{percent(trained.value)} of {images}. Each was judged by a model that was fitted "
        "without its patient. The final model is fitted on all patients."
    )
    if lacking:
        yield f"That leaves out the {counted(lacking, 'site')} that sent no counts."
    if untrained:
        yield (
            f"Before training (zero-shot), it got {percent(untrained.value)}. "
            + _verdict(trained, untrained)
        )
    classes = results.get("per_class")
    if len(classes) < 2:
        return
    largest = max(classes, key=lambda name: classes[name]["images"])
    guessing = classes[largest]["images"] / sum(each["images"] for each in classes.values())
    if guessing > max(trained.value / 2, 1.5 / len(classes)):
        yield (
            f"Always answering “{largest}”, the commonest class, would get {percent(guessing)}. "
            "Balanced accuracy, which weighs all classes equally, is the fairer measure here."
        )
    weakest = min(classes, key=lambda name: (classes[name]["recall"], -classes[name]["images"]))
    if (recall := results.recall("global", weakest)) and recall.value < 1:
        yield f"The weakest class is “{weakest}”: {recall.right} of {recall.images} recognised."


def _verdict(trained: Proportion, untrained: Proportion) -> str:
    # Of the figures as they are printed, so that the reader's subtraction agrees.
    gap = abs(round(trained.value, 3) - round(untrained.value, 3))
    points = f"{gap * 100:.1f} percentage points"
    if trained.is_clearly_above(untrained):
        return f"Training gained {points}, and the two 95% intervals do not overlap."
    if untrained.is_clearly_above(trained):
        return f"Training made the model worse, by {points}."
    if trained.low is None:
        return f"They differ by {points}; without counts, no interval can be given."
    return "The two 95% intervals overlap, so this does not show a clear difference."


def _privacy(history: History) -> Iterator[str]:
    if (epsilon := history.epsilon) is None:
        return
    yield (
        f"The sites trained with differential privacy, at ε ≤ {formatting.bound(epsilon)} for each "
        f"{history.privacy_unit}. Its noise usually costs some accuracy."
    )
    if history.privacy_unit == "patient":
        yield "Every number of training images here is a number of patients, with noise."
    if (noise := history.score_noise) is not None:
        yield (
            "The scores are noised too. They count patients where this report says images, and "
            f"each count is off by about {noise:.1f}, which the intervals do not take into "
            "account. There is no AUROC or other clinical score, since those would need "
            "histograms without noise."
        )
    elif history.study.data.path and not history.study.partition.policy:
        yield (
            "The scores are exact, and ε does not cover them: this simulation has no policy. Real "
            "sites would send noised scores, and no clinical ones."
        )
    else:
        yield "These scores carry no noise, and ε does not cover them."


def _independence(history: History) -> Iterator[str]:
    if sites := history.model_makers:
        yield (
            f"This is no external test: {listing(sites)} took part in the model's own study. The "
            "patients whom that study trained or calibrated on are left out."
        )
    if count := history.info.images.get("used_by_model"):
        yield (
            f"This is no external test: {counted(count, history.unit)} of this data belong to "
            "patients whom the model's own study trained or calibrated on, and are left out."
        )
    if not is_study_id(history.study.given_study):
        yield (
            "The model's file is of an older release and lacks the id of its study, so its "
            "training patients may be among those that were scored."
        )
    yield "This is an independent test only if the model was trained on none of these patients."


def cautions(history: History, results: Results) -> Iterator[str]:
    study = history.study
    if history.backbone == "tiny":
        yield "The backbone “tiny” is untrained and exists for tests. Its scores mean nothing."
    if history.backbone == "vit-minilm":
        yield "The backbone “vit-minilm” is a stand-in for demonstrations, much weaker than CLIP."
    if history.unit == "case":
        yield (
            "A case is a volume, a slide or a set of images with one label. It gets one "
            f"prediction, from the mean of at most {study.data.case_images} of its images."
        )
    if study.given_model:
        yield from _independence(history)
    elif study.spec.reference:
        yield (
            "This is a baseline to compare with, and not federated learning. "
            f"{study.spec.reference}"
        )
    if study.data.path:
        how = "by its own site column" if study.partition.scheme == "natural" else "artificially"
        yield f"This is a simulation: one data set was divided among the sites {how}."
    if earlier := history.info.earlier_rosters:
        first, last = (
            listing(sorted(s), MOST_SITES) for s in (earlier[0], history.info.roster or ())
        )
        yield (
            f"The study began with {first}, and went on with {last}. The test scores are those of "
            "the later sites. The numbers of training images may be those of the first sites."
        )
    if declined := history.declined:
        rules = [f"{site} ({rule})" for site, rule in declined.items()]
        yield (
            f"{counted(len(rules), 'site')} declined the study or a part of it, under a rule of "
            f"the site's own policy: {listing(rules)}."
        )
    missing = [site for site, why in results.get("missing").items() if not why.startswith(DECLINED)]
    if missing:
        yield f"The scores lack the {results.part} images of {listing(missing)}."
    if withheld := results.without_counts:
        yield (
            f"{counted(len(withheld), 'site')} sent no counts: {listing(withheld)}. Their images "
            "are missing from the overall scores, and count only in the sites' own scores, which "
            "were rounded to whole percent."
        )
    if results.get("mean_of_sites"):
        yield MEAN_OF_SITES
    elif results.get("mean_of_sites", "personal"):
        yield (
            "The personal scores are means of the sites' own rounded scores, while the global "
            "model's are pooled. To compare the two, use the table of sites."
        )
    if lacking := (history.summary or {}).get("without_histograms"):
        yield (
            f"AUROC and the other clinical scores lack {listing(sorted(lacking))}, which sent no "
            "histograms of scores."
        )
    if refused := history.refused_updates.total():
        yield f"Updates left out of training: {refused:,}. The table of sites says why."
    if clipped := history.clipped_updates:
        yield f"Updates that were unusually large and so were scaled down (clipped): {clipped:,}."
    yield from _privacy(history)
    classes = results.get("per_class")
    if few := [name for name in classes if classes[name]["images"] < FEW_IMAGES]:
        yield (
            f"Recall is uncertain for {counted(len(few), 'class')} with fewer than {FEW_IMAGES} "
            f"{results.part} {results.unit}s: {listing(few)}."
        )
    if classes and (unscored := [name for name in study.classes if name not in classes]):
        yield f"No {results.part} image was scored for: {listing(unscored)}."
    if notes := history.info.notes:
        yield (
            f"The run made {counted(len(notes), 'note')} on its data and settings. Notes can name "
            "image files, so they are kept in the run folder's run.json and not repeated here."
        )
