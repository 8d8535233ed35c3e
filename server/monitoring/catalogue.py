"""The metrics of every study. A name that ends in `_total` is a counter, any other a gauge."""

from contextlib import suppress

from fedprompt.common.errors import InputError
from fedprompt.common.methods import registry
from fedprompt.server.diagnostics.base import diagnostics_of

PREFIX = "fedprompt_"

METRICS = {
    "study_info": "Always 1. Names the study, its method, its backbone and the prompt mode.",
    "study_state": "1 for the state that the study is in, 0 for the others.",
    "last_progress_timestamp_seconds": "When the last round ended or, if later, the study began.",
    "rounds_total": "Finished rounds.",
    "rounds_planned": "Rounds that the study is to run.",
    "round_duration_seconds": "How long the last round took.",
    "round_timeout_seconds": "How long a step of a round waits for a site.",
    "sites_invited": "Sites asked to train in the last round.",
    "sites_answered": "Invited sites that replied in time, with a usable update or not.",
    "sites_accepted": "Sites whose update the last round used.",
    "sites_late": "Invited sites that did not reply in time.",
    "sites_refused": "Invited sites that were left out of the last round, by reason.",
    "sites_not_admitted": "Sites turned away at the handshake, by reason.",
    "sites_absent": "Provisioned sites that were not connected in the last round.",
    "sites_clipped": "Sites whose update was clipped in the last round.",
    "sites_declined": "Sites whose policy forbids the study.",
    "sites_without_counts": "Sites that sent no confusion counts, and that pooled scores lack.",
    "sites_omitted": "Sites beyond the cap, which have no series of their own.",
    "updates_refused_total": "Updates left out so far, by reason.",
    "updates_clipped_total": "Updates clipped so far.",
    "privacy_epsilon": "The largest privacy loss of any site so far.",
    "privacy_epsilon_budget": "The privacy loss that the study allows each site.",
    "training_loss": "Mean training loss per image in the last round.",
    "validation_score_ratio": "The last round's scores on validation images.",
    "best_validation_score_ratio": "The global model's highest validation score of any round.",
    "test_score_ratio": "A finished study's scores on test images.",
    "curve_balanced_accuracy_ratio": "Validation balanced accuracy at evenly spaced rounds.",
    "class_recall_ratio": "The last round's recall of a class on validation images.",
    "class_images": "Validation images of a class in the last round.",
    "classes_omitted": "Classes beyond the cap, which have no series of their own.",
    "upload_values": "Trained numbers that one site sends in one round.",
    "round_sent_bytes": "Message contents sent to all sites in the last round.",
    "round_received_bytes": "Message contents received from all sites in the last round.",
    "sent_bytes_total": "Message contents sent to all sites in all rounds.",
    "received_bytes_total": "Message contents received from all sites in all rounds.",
    "site_status": "Always 1. The status is new, ok, or why the site was last left out.",
    "site_awaited": "1 while the coordinator is waiting for the site.",
    "site_last_heard_timestamp_seconds": "The end of the last round in which the site replied.",
    "site_silent_rounds": "Rounds in a row that wanted the site and heard nothing.",
    "site_training_images": "Images that the site last trained on.",
    "site_training_loss": "The site's latest mean training loss per image.",
    "site_validation_score_ratio": "The latest scores on the site's validation images.",
    "site_updates_clipped_total": "The site's updates that were clipped so far.",
    "site_privacy_epsilon": "The site's privacy loss so far.",
}


def all_metrics() -> dict[str, str]:
    """With those of each installed method, whose name comes first in theirs."""
    found = dict(METRICS)
    for name, method in registry.installed().items():
        with suppress(InputError):  # Its own runs will say why.
            own = diagnostics_of(method).metrics()
            found |= {f"{name}_{metric}": meaning for metric, meaning in own.items()}
    return found
