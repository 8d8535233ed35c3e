import pytest

from fedprompt.common.settings.loading import given_values, resolve
from studies import EXAMPLES


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("[cf]*.toml")), ids=lambda path: path.stem)
@pytest.mark.parametrize("is_baseline", [False, True])
def test_a_papers_protocol_gets_none_of_our_additions(path, is_baseline):
    study = resolve(given_values(path, {"method": "promptfl"} if is_baseline else {}))
    training = study.training
    assert (study.backbone.prompt_mode, training.optimizer) == ("full", "sgd")
    assert (training.prior_weight, training.centring, training.max_batches) == (0, 0, None)
