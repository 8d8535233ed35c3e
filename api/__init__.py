"""The public Python interface. The commands call these same functions."""

from fedprompt.api.backbones import InstalledBackbone, clear_cache, list_backbones, pull
from fedprompt.api.checks import DataReport, check, check_site
from fedprompt.api.codebooks import check_codebook, draft_codebook
from fedprompt.api.comparisons import Comparison, compare, load_comparison
from fedprompt.api.federation import (
    keygen,
    provision,
    renew,
    revoke,
    serve_coordinator,
    serve_site,
    site_status,
)
from fedprompt.api.leading import (
    RemoteRun,
    check_study,
    download,
    latest_survey,
    read_run_file,
    status,
    stop,
    study_progress,
    submit,
    survey,
    write_survey,
)
from fedprompt.api.models import Evaluation, Model, load_model
from fedprompt.api.runs import Run, SiteModels, list_runs, load_run, load_site_models, monitor
from fedprompt.api.site_records import approve, decline, proposals, repair, site_scores, write_audit
from fedprompt.api.studies import demo, partition, simulate
from fedprompt.client.gate.approval import Proposal
from fedprompt.client.gate.audit import Audit, audit
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.observer import Observer
from fedprompt.common.tasks.base import Prediction

__all__ = [
    "Audit",
    "Comparison",
    "DataReport",
    "Evaluation",
    "InputError",
    "InstalledBackbone",
    "Model",
    "Observer",
    "Prediction",
    "Proposal",
    "RemoteRun",
    "Run",
    "RunError",
    "SiteModels",
    "approve",
    "audit",
    "check",
    "check_codebook",
    "check_site",
    "check_study",
    "clear_cache",
    "compare",
    "decline",
    "demo",
    "download",
    "draft_codebook",
    "keygen",
    "latest_survey",
    "list_backbones",
    "list_runs",
    "load_comparison",
    "load_model",
    "load_run",
    "load_site_models",
    "monitor",
    "partition",
    "proposals",
    "provision",
    "pull",
    "read_run_file",
    "renew",
    "repair",
    "revoke",
    "serve_coordinator",
    "serve_site",
    "simulate",
    "site_scores",
    "site_status",
    "status",
    "stop",
    "study_progress",
    "submit",
    "survey",
    "write_audit",
    "write_survey",
]
