"""The way out of a site. Only what the query declares, and the policy allows, gets through."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedprompt.client.gate.admission import Admitted, require_survey_approval
from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.privacy.enforcement import require_noised
from fedprompt.client.secagg import keys
from fedprompt.client.site import Site, SiteError, failing_as
from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.queries.base import Disclosure, Query
from fedprompt.common.queries.survey import SurveyQuery, SurveyReply
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import CHECK
from fedprompt.common.wire.messages import Body, Failure, Rule

_FROM_HISTOGRAMS = {
    Disclosure.HISTOGRAMS,
    Disclosure.COARSE_HISTOGRAMS,
    Disclosure.PROJECTED_FEATURES,
}


class Answer(NamedTuple):
    reply: Body
    arrays: Arrays
    # For a masked study, where `Query.summands` cannot work them out from the other two.
    summands: dict[str, Real] | None = None


def release(admitted: Admitted, query: Query, answer: Answer) -> tuple[Answer, Answer | None]:
    """What leaves, and in a masked study what that was made from, for the audit log."""
    site, study, fields = admitted.site, query.study, query.reply_fields()
    declared = query.reply_tensors(admitted.layout)
    _require_declared(answer.arrays, {name: shape for name, (shape, _) in declared.items()})
    if study.is_private:
        fields = {k: v for k, v in fields.items() if v != Disclosure.TRAINING_METRICS}
    has_counts = Disclosure.CONFUSION_COUNTS in fields.values()
    if has_counts and not query.masking and not admitted.gives_exact_counts:
        fields = {k: v for k, v in fields.items() if v != Disclosure.CONFUSION_COUNTS}
    plain = Answer(_only(query, answer.reply, fields), answer.arrays)
    # A site that withholds something from a masked sum adds zeros, which disclose nothing.
    disclosed = {declared[n][1] for n, v in plain.arrays.items() if v.any() or not query.masking}
    disclosed |= {*fields.values()}
    if admitted.budget:
        require_noised(disclosed, plain.reply, admitted.budget.account, site.has_policy)
    _check_policy(admitted, query, plain.arrays, disclosed)
    admitted.require_approval()  # It may have been withdrawn during the work.
    with failing_as(Failure.STATE):
        admitted.overlap.record(disclosed)
    if not study.secure_aggregation and not query.masking:
        return plain, None

    in_the_clear = {Disclosure.METADATA, Disclosure.EPSILON}
    if site.policy.own_scores or not study.secure_aggregation:
        in_the_clear.add(Disclosure.OWN_SCORES)
    clear = _only(query, plain.reply, [name for name in fields if fields[name] in in_the_clear])
    # The exact one follows from the site's size, which a masked study hides.
    if study.secure_aggregation and getattr(clear, "epsilon", None) is not None:
        clear = clear.model_copy(update={"epsilon": study.privacy.epsilon})
    if not query.masking:
        arrays = {n: v for n, v in plain.arrays.items() if declared[n][1] in in_the_clear}
        return Answer(clear, arrays), Answer(plain.reply, {})
    summands = answer.summands or query.summands(site.name, plain.reply, plain.arrays)
    _require_declared(summands, query.summand_shapes(admitted.layout))
    return Answer(clear, _mask(admitted, query, summands)), plain


def release_survey(site: Site, query: SurveyQuery, reply: SurveyReply) -> Answer:
    fields = query.reply_fields()
    if not site.policy.label_counts:
        fields = {name: kind for name, kind in fields.items() if kind != Disclosure.LABELS}
    require_survey_approval(site, query)  # It may have been withdrawn during the work.
    return Answer(_only(query, reply, fields), {})


def _only(query: Query, reply: Body, names: Iterable[str]) -> Body:
    """The reply with every field but the named ones at its default."""
    include: dict[str, Any] = {}
    for name in names:
        *outer, inner = name.split(".")
        level = include
        for key in outer:
            level = level.setdefault(key, {})
        level[inner] = True
    return query.reply_type.model_validate(reply.model_dump(include=include))


def _require_declared(arrays: Mapping[str, np.ndarray], shapes: Shapes) -> None:
    if extra := [name for name, array in arrays.items() if shapes.get(name) != array.shape]:
        raise DeclinedError(Rule.METHODS, f"the query does not declare the tensor {extra[0]}")


def _check_policy(
    admitted: Admitted, query: Query, arrays: Arrays, disclosed: set[Disclosure]
) -> None:
    policy = admitted.site.policy
    policy.check_values(sum(array.size for array in arrays.values()))
    if Disclosure.FEATURE_SUMS in disclosed:
        policy.check_feature_sums(query.study)
    if disclosed & _FROM_HISTOGRAMS:
        policy.check_histograms()
    if Disclosure.HISTOGRAMS in disclosed and not (query.masking or admitted.gives_exact_counts):
        raise DeclinedError(Rule.MIN_COUNT, "histograms without masks would hold small counts")
    if Disclosure.PROJECTED_FEATURES in disclosed and not admitted.offers_projections():
        raise DeclinedError(
            Rule.FEATURE_SUMS, "the study asks for sums of the validation images' features"
        )


def _mask(admitted: Admitted, query: Query, summands: dict[str, Real]) -> Arrays:
    """The coordinator cannot check them, so this does: their range, and that they are finite."""
    assert query.masking and admitted.key
    site, sites = admitted.site, len(query.masking.offers)
    summands = summands | {CHECK: np.ones(1)}
    site.policy.check_values(sum(value.size for value in summands.values()))
    try:
        values = {name: fixed_point.encode(value, sites) for name, value in summands.items()}
    except OverflowError as error:
        raise SiteError(Failure.DIVERGED) from error
    context = keys.shared_context(query, admitted.layout.given)
    masked = keys.add_masks(values, site.name, admitted.key, query.masking, context)
    return masked | {name: masked[name] % by for name, by in query.moduli(admitted.layout).items()}
