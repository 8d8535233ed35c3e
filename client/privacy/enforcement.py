"""The gate's rules for a private study: what leaves has noise, or does not depend on the data."""

from collections.abc import Collection

from fedprompt.client.data.splitting import split_unit
from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.privacy.ledger import Account
from fedprompt.client.site import Parts, SiteError, bad_request
from fedprompt.common.queries.base import Contribution, Disclosure, Layout, Query
from fedprompt.common.wire.messages import PARTS, Body, Failure, Rule

_SCORES = {Disclosure.CONFUSION_COUNTS, Disclosure.OWN_SCORES}
# A simulated site without a policy holds the user's own data, and gives these without noise.
_EXACT_IN_SIMULATIONS = {*_SCORES, Disclosure.HISTOGRAMS}


def disjoint_parts(parts: Parts) -> Parts:
    """Keeps each patient in their first part only, since each part has the whole epsilon."""
    earlier: set[str] = set()
    kept = {}
    for part in PARTS:
        kept[part] = [sample for sample in parts[part] if split_unit(sample) not in earlier]
        earlier.update(map(split_unit, kept[part]))
    return kept


def require_payable(query: Query, layout: Layout, has_policy: bool) -> None:
    """Refuses, before any work, a query whose answer depends on the data and states no epsilon."""
    tensors = (disclosure for _, disclosure in query.reply_tensors(layout).values())
    declared = {*query.reply_fields().values(), *tensors}
    if Disclosure.EPSILON not in declared and not declared <= _free(has_policy):
        raise bad_request("a private study asks for something that would get no noise")


def require_noised(
    disclosed: Collection[Disclosure], reply: Body, account: Account, has_policy: bool
) -> None:
    """Raises `SiteError` unless the ledger covers all that a reply is declared to disclose."""
    covered = _free(has_policy)
    if isinstance(reply, Contribution) and reply.epsilon is not None:
        covered |= {Disclosure.UPDATE, Disclosure.FEATURE_SUMS}
    if (noise := getattr(reply, "noise", None)) and account.parts()[noise.part]:
        covered |= _SCORES
    if _has_noised_counts(reply, account):
        covered.add(Disclosure.COUNTS)
    if uncovered := sorted(each.name.lower() for each in {*disclosed} - covered):
        raise SiteError(Failure.INTERNAL) from ValueError(f"not paid for: {', '.join(uncovered)}")


def check_noised_size(size: int, policy: Policy, is_summed: bool) -> None:
    """The rules on sizes go by the noised one, or a refusal would tell of the exact one."""
    least = {Rule.MIN_TRAIN_IMAGES: policy.min_train_images, Rule.MIN_COUNT: policy.min_count}
    if is_summed:
        least[Rule.MIN_SUMMED_IMAGES] = policy.min_summed_images
    for rule, fewest in least.items():
        if size < fewest:
            raise DeclinedError(rule, f"with noise, the study leaves {size} training patients")


def _free(has_policy: bool) -> set[Disclosure]:
    return {Disclosure.METADATA, Disclosure.EPSILON, *(() if has_policy else _EXACT_IN_SIMULATIONS)}


def _has_noised_counts(reply: Body, account: Account) -> bool:
    """A reply that release 0.2.0 stored keeps the size with which it has already left."""
    size = getattr(reply, "train_images", None) or getattr(reply, "examples", None)
    drawn = {0, *(account.histogram or {}).values()}
    is_size_drawn = size == account.size or account.unit == "image"
    return is_size_drawn and drawn >= {*(getattr(reply, "label_counts", None) or ())}
