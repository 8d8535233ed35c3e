"""Puts the survey to the sites that are connected."""

import hashlib
from typing import Any

from flwr.app import Message

from fedprompt.common.queries.survey import MODALITIES, SurveyQuery, SurveyReply
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import pack
from fedprompt.server.exchange import Exchange
from fedprompt.server.run_folder import timestamp
from fedprompt.server.survey.flags import BRIGHTNESS_NAMES, SIDE_NAMES, find_flags
from fedprompt.strategies.screening import Refusal, RefusedError, open_reply

# A site may have to load the backbone, and time it.
SURVEY_SECONDS = 180
# A site can only say yes or no to a name, so these are asked about besides the study's.
_USUAL_BACKBONES = (
    *("ViT-B-16:openai", "ViT-B-32:openai", "hf:facebook/dinov2-small", "hf:facebook/dinov2-base"),
    *("hf:google/siglip-base-patch16-224", "vit-minilm", "tiny"),
)


def run_survey(exchange: Exchange, study: Study, lead: str) -> dict[str, Any]:
    """What `fedprompt survey --json` prints. A site that gives no answer has a `problem`."""
    exchange, shared = exchange.among(study.sites), study.shareable()
    # The same survey has the same id, so that a site which has approved it need not again.
    key = hashlib.sha256(shared.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]
    query = SurveyQuery(study_id=key, study=shared, submitted_by=lead, backbones=_USUAL_BACKBONES)
    nodes, content = exchange.nodes(), pack(query)
    messages = [Message(content, node, query.message_type) for node in nodes]
    replies = {
        r.metadata.src_node_id: r for r in exchange.send("surveying", messages, SURVEY_SECONDS)
    }
    problems = dict.fromkeys(exchange.expected_sites(), Refusal.NOT_CONNECTED.value)
    answers: dict[str, SurveyReply] = {}
    for node, each in nodes.items():
        try:
            reply = open_reply(replies.get(node), SurveyReply)[0]
            if reply.has_classes is not None and len(reply.has_classes) != len(study.classes):
                raise RefusedError(Refusal.MALFORMED)
            answers[each.site or ""] = reply
        except RefusedError as error:
            problems[each.site or ""] = error.reason
    flags = find_flags(answers, skips_labels=study.data.unknown_labels == "skip")
    return {
        "taken": timestamp(),
        "by": lead,
        "classes": list(study.classes),
        "method": study.method,
        "backbone": study.backbone.shown_name,
        "sites": {
            site: _describe(answers[site], study) | {"flags": flags[site], "problem": None}
            if site in answers
            else {"flags": [], "problem": problems[site]}
            for site in sorted(problems)
        },
    }


def _describe(reply: SurveyReply, study: Study) -> dict[str, Any]:
    """The reply with names in place of positions."""
    has = (
        None
        if reply.has_classes is None
        else dict(zip(study.classes, reply.has_classes, strict=True))
    )
    installed = zip(_USUAL_BACKBONES, reply.installed, strict=False)
    return reply.model_dump(mode="json", exclude={"has_classes"}) | {
        "classes": has,
        "modality": dict(zip(MODALITIES, reply.modality, strict=True)),
        "side": dict(zip(SIDE_NAMES, reply.side, strict=True)),
        "brightness": dict(zip(BRIGHTNESS_NAMES, reply.brightness, strict=True)),
        "installed": [name for name, is_installed in installed if is_installed],
    }
