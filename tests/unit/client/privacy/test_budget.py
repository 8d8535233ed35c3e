import numpy as np
import pytest
from opacus.accountants import RDPAccountant

from fedprompt.api import audit
from fedprompt.client import training
from fedprompt.client.gate.policy import Policy
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.accounting import ORDERS, epsilon
from fedprompt.client.privacy.budget import Budget
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.common.errors import RunError
from fedprompt.common.queries.base import Query
from learning import samples_of
from sites import Visit, seed_the_noise
from studies import assert_same_prompts, study

USUAL = {"privacy.epsilon": 4, "rounds": 3, "training.batch_size": 6}

pytestmark = [
    pytest.mark.filterwarnings("ignore:Optimal order"),
    pytest.mark.usefixtures("true_size"),
]


@pytest.fixture
def visit(tiny, pictures, tmp_path):
    samples = samples_of(pictures, every=10)

    def visit(method="promptfl", settings=None, folder="state", **more):
        chosen = study(method, USUAL | (settings or {}))
        return Visit(tiny, tmp_path / folder, samples, chosen, **more)

    return visit


@pytest.fixture
def accountant(monkeypatch):
    """Opacus's own, stepped by each noisy step that is really taken, and each size drawn."""
    accountant, backward = RDPAccountant(), training.noised_backward
    gaussian = randomness.gaussian

    def drawn(deviation, *shape):
        if shape == (1,):
            accountant.step(noise_multiplier=deviation, sample_rate=1)
        return gaussian(deviation, *shape)

    def counted(learner, state, batch, received, noise, expected):
        accountant.step(noise_multiplier=noise, sample_rate=expected / 12)
        backward(learner, state, batch, received, noise, expected)

    monkeypatch.setattr(training, "noised_backward", counted)
    monkeypatch.setattr(randomness, "gaussian", drawn)
    return lambda: pytest.approx(accountant.get_epsilon(1e-5, alphas=ORDERS), rel=1e-9)


def test_epsilon_is_the_accountants_and_a_repeated_round_is_paid_for(visit, accountant):
    site = visit()
    for number, base, shift in ((1, 0, 0), (1, 0, 0.1), (2, 1, 0), (3, 2, 0)):
        reply = site.train(number, base, shift)[0]
        assert reply.epsilon == accountant() == Ledger.read(site.folder).epsilon
    assert 3.96 < reply.epsilon <= 4
    assert site.hello()[0].epsilon == reply.epsilon
    assert site.train(3, 2, shift=0.1) == site.train(4, 3) == "declined:study_epsilon"
    assert visit(settings={"rounds": 4}).train(4, 3) == "declined:study_epsilon"
    more = visit(settings={"rounds": 4, "privacy.epsilon": 5}).train(4, 3)[0]
    assert 4.9 < more.epsilon <= 5
    assert more.epsilon == accountant()


def test_a_repeated_request_never_gets_fresh_noise(visit):
    site = visit()
    first = site.train()[1]
    site.train(shift=0.1)
    site.train(2, 1)
    ledger = Ledger.read(site.folder)
    assert_same_prompts(site.train()[1], first)
    assert_same_prompts(visit(settings={"round_timeout": 5}).train()[1], first)
    assert Ledger.read(site.folder) == ledger


def test_the_noise_does_not_follow_from_the_seed(visit):
    first, second = (visit(folder=name).train()[1]["text"] for name in "ab")
    assert np.mean(first == second) < 0.1


def test_studies_add_up_to_the_sites_limit(visit, accountant):
    rules = {"max_epsilon": 4, "total_epsilon": 5.5}
    first, second, third = (visit(study_id=name, **rules) for name in "abc")
    for number in (1, 2, 3):
        first.train(number, number - 1)
    assert [second.train(number, number - 1)[0].round for number in (1, 2)] == [1, 2]
    assert second.train(3, 2) == third.hello() == third.evaluate() == "declined:total_epsilon"
    found = audit(first.folder)
    assert found.epsilon == accountant()
    assert 5 < found.epsilon <= 5.5
    (first.folder / "privacy.json").unlink()
    with pytest.raises(RunError, match="has lost charges"):
        audit(first.folder)


def test_no_reply_leaves_or_is_kept_unless_its_charge_is_on_disk(visit, monkeypatch):
    def full_disk(*_):
        raise OSError

    monkeypatch.setattr(Ledger, "write", full_disk)
    site = visit()
    assert site.train() == "state-unavailable"
    assert not list(site.folder.rglob("*.safetensors"))


@pytest.mark.parametrize("content", ["", '{"format": 1, "studies": 3}', '{"format": 3}'])
def test_a_damaged_ledger_is_no_fresh_budget(visit, content):
    site = visit()
    site.train()
    (site.folder / "privacy.json").write_text(content)
    assert site.train(2, 1) == "state-unavailable"


def test_a_private_round_cannot_grow_from_one_without_privacy(visit):
    visit("fedmgp", {"privacy.epsilon": None}).train()
    assert visit("fedmgp").train(2, 1) == "state-unavailable"


def test_no_study_can_score_the_training_images(visit):
    with pytest.raises(ValueError, match="'validation' or 'test'"):
        visit().evaluate("train")
    assert visit().evaluate("test")[0].noise.part == "test"


def test_fedmgps_number_of_groups_does_not_follow_from_the_labels(visit):
    sent, rules = [], dict.fromkeys(("min_train_images", "min_count", "min_summed_class"), 1)
    for budget in (None, 4):
        settings = {"fedmgp.groups": "auto", "privacy.epsilon": budget}
        site = visit("fedmgp", settings, folder=str(budget), **rules)
        site.samples = site.samples[::3]
        sent.append(len(site.train()[0].report.vectors["text_scores"]))
    assert sent == [2, 5]


def test_capts_histogram_is_noised_once_and_paid_for(visit, monkeypatch):
    seed_the_noise(monkeypatch)
    hello = visit("capt").hello()[0]
    assert hello.label_counts != (3, 3, 3, 3)
    size, histogram = Ledger.read(visit().folder).charges()
    assert epsilon([histogram], 1e-5) == pytest.approx(0.25 * 4, rel=0.015)
    assert hello.epsilon == epsilon([size, histogram], 1e-5)
    assert visit("capt").hello()[0] == hello
    small = visit("capt", min_count=5).hello()[0].label_counts
    assert (
        small == tuple(count * (count >= 5) for count in hello.label_counts) != hello.label_counts
    )
    replies = [visit("capt").train(number, number - 1)[0] for number in (1, 2, 3)]
    assert 3.96 < replies[-1].epsilon <= 4
    assert visit("promptfl", folder="other").hello()[0].label_counts is None


def test_the_histograms_noise_has_the_charged_deviation(tmp_path, monkeypatch):
    seed_the_noise(monkeypatch)
    chosen = study("capt", USUAL | {"classes": [f"c{number}" for number in range(4000)]})
    budget = Budget(tmp_path, Policy(), Query(study_id="a" * 32, study=chosen))
    noise = np.array(budget.histogram([100] * 4000)) - 100
    ((deviation, rate, steps),) = budget.account.charges
    assert (noise.std(), rate, steps) == (pytest.approx(deviation, rel=0.04), 1, 1)
