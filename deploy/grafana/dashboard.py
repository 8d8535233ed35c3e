"""Prints the dashboard's JSON. `make dashboard` writes it to dashboards/fedprompt.json."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, QueryVariable, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import VariableRefresh, VariableSort
from panels import RATIO, SOURCE, bars, by_round, grid, number, over_time, series, word

MODELS = ("global", "personal")
NO_PRIVACY = "not used"
BASES = (
    "Scores are pooled over images. Where sites withhold their counts, the mean of the sites' own "
    "scores (site-mean) stands in."
)


def running():
    colours = {".*": "red", "running": "green", "finished": "blue", "queued|stopped": "orange"}
    yield word("State", {"{{state}}": f"{series('study_state')} == 1"}, 3, colours)
    about = "{{method}} on {{backbone}} ({{prompt_mode}})"
    yield word("Method, backbone and prompt mode", {about: series("study_info")}, 6, {})
    yield number("Rounds", {"done": series("rounds_total"), "planned": series("rounds_planned")})
    idle = f"time() - {series('last_progress_timestamp_seconds')}"
    yield number("Since the last round", {"idle": idle}, unit="s")
    spent = {"spent": series("privacy_epsilon"), "budget": series("privacy_epsilon_budget")}
    yield number("Largest ε of any site", spent, empty=NO_PRIVACY)
    # MetricsDown belongs to no study.
    alerts = (f'ALERTS{{study="{study}", alertstate="firing"}}' for study in ("$study", ""))
    firing = f"count by (alertname) ({' or '.join(alerts)})"
    firing += ' or on () label_replace(vector(0), "alertname", "none", "", "")'
    yield word("Alerts", {"{{alertname}}": firing}, 6, {".*": "red", "none": "green"})
    outcomes = ("invited", "answered", "accepted", "late", "absent")
    yield over_time("Sites in a round", {name: series(f"sites_{name}") for name in outcomes})
    yield over_time("Round duration", {"round": series("round_duration_seconds")}, unit="s")
    traffic = {"to sites": series("round_sent_bytes"), "from sites": series("round_received_bytes")}
    yield over_time("Bytes in a round", traffic, unit="decbytes")


def learning():
    curves = {m: series("curve_balanced_accuracy_ratio", f'model="{m}"') for m in MODELS}
    yield by_round("Balanced accuracy by round (validation)", curves).description(BASES)
    headline = series("validation_score_ratio", 'score=~"accuracy|macro_f1"')
    scores = {"{{model}} {{score}} ({{basis}})": headline}
    yield over_time("Validation scores", scores, unit=RATIO).description(BASES)
    yield over_time("Training loss", {"loss": series("training_loss")}, empty="not reported")
    tiers = series("validation_score_ratio", 'model="global", score=~"head|mid|tail"')
    yield over_time("Recall of head, mid and tail classes", {"{{score}}": tiers}, unit=RATIO)
    recall = {model: series("class_recall_ratio", f'model="{model}"') for model in MODELS}
    columns = {"images": series("class_images")} | recall
    yield grid("Recall by class (validation)", "class", columns, 8, dict.fromkeys(MODELS, RATIO))
    tested = series("test_score_ratio", 'score="balanced_accuracy"')
    final = bars("Balanced accuracy on test images", {"{{model}} ({{basis}})": tested}, unit=RATIO)
    yield final.no_value("when the study ends")


def hospitals():
    yield number("Declined the study", {"sites": series("sites_declined")}, 4)
    yield number("Not admitted", {"sites": f"sum({series('sites_not_admitted')})"}, 4)
    yield number("Updates left out", {"updates": f"sum({series('updates_refused_total')})"}, 4)
    yield number("Updates clipped", {"updates": series("updates_clipped_total")}, 4)
    yield number("Sent no counts", {"sites": series("sites_without_counts")}, 4).description(
        "The pooled scores lack these sites' images."
    )
    yield number("Sites not listed", {"sites": series("sites_omitted")}, 4).description(
        "Only so many sites have series of their own. Those in trouble come first."
    )
    scores = {
        model: series("site_validation_score_ratio", f'model="{model}", score="accuracy"')
        for model in MODELS
    }
    columns = {
        "last heard": f"1000 * {series('site_last_heard_timestamp_seconds')}",
        "silent rounds": series("site_silent_rounds"),
        "awaited now": series("site_awaited"),
        "images": series("site_training_images"),
        "loss": series("site_training_loss"),
        **scores,
        "clipped": series("site_updates_clipped_total"),
        "ε": series("site_privacy_epsilon"),
    }
    units = dict.fromkeys(MODELS, RATIO) | {
        "last heard": "dateTimeFromNow",
        "awaited now": "bool_yes_no",
    }
    status = f"max by (site, status) ({series('site_status')})"
    yield grid("Sites, with their validation accuracy", "site", columns, 24, units, status)
    trouble = {"{{reason}}": series("sites_refused"), "clipped": series("sites_clipped")}
    yield over_time("Updates left out or clipped in a round", trouble)
    yield over_time("Global model's accuracy by site", {"{{site}}": scores["global"]}, unit=RATIO)
    yield over_time("ε by site", {"{{site}}": columns["ε"]}, empty="not reported")


def fedmgp():
    yield bars("Draws of each group", {"{{modality}} {{group}}": series("fedmgp_draws_total")})
    yield over_time("Similarity to global groups", {"{{modality}}": series("fedmgp_similarity")})
    yield over_time("Entropy of the draw", {"{{modality}}": series("fedmgp_draw_entropy")})


def capt():
    yield bars(
        "Sites in each cluster", {"{{clustering}} {{cluster}}": series("capt_cluster_sites")}
    )
    kinds = ("similarity", "heterogeneity")
    columns = {kind: series("capt_site_cluster", f'clustering="{kind}"') for kind in kinds}
    yield grid("Each site's clusters", "site", columns, 8)
    yield over_time("Rounds between merges", {"period": series("capt_period_rounds")})


def fedmap():
    names = {"Effective rank": "effective_rank", "Misalignment": "misalignment"}
    for title, name in names.items():
        yield over_time(title, {"mean over sites": series(f"fedmap_{name}")}, empty="not reported")
    columns = {title.lower(): series(f"fedmap_site_{name}") for title, name in names.items()}
    yield grid("Geometry by site", "site", columns, 8)


ROWS = {"Is it running?": running, "Is it learning?": learning}
ROWS |= {"Which hospital is in trouble?": hospitals}
# These start folded, since a study has only one of them. PromptFL has nothing of its own.
METHOD_ROWS = {"FedMGP": fedmgp, "CAPT": capt, "FedMAP": fedmap}


def dashboard():
    selector = (
        QueryVariable("study")
        .label("Study")
        .datasource(SOURCE)
        .query("label_values(fedprompt_study_state, study)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.NATURAL_ASC)
    )
    board = Dashboard("fedprompt").uid("fedprompt").with_variable(selector)
    board.readonly().refresh("10s").time("now-1h", "now")
    for title, panels in ROWS.items():
        board.with_row(Row(title))
        for panel in panels():
            board.with_panel(panel)
    for method, panels in METHOD_ROWS.items():
        row = Row(f"What is {method} doing?")
        for panel in panels():
            row.with_panel(panel)
        board.with_row(row)
    built = board.build()
    # The SDK leaves ids out, and Grafana tells panels apart by them.
    every = [each for top in built.panels for each in (top, *getattr(top, "panels", ()))]
    for identifier, panel in enumerate(every, start=1):
        panel.id_val = identifier
    return built


if __name__ == "__main__":
    print(JSONEncoder(indent=1, sort_keys=True).encode(dashboard()))
