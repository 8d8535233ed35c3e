import pytest
import torch

from fedprompt.client.training import _step
from learning import batch_of, first_round, losses_of, make_learner, samples_of, trained
from pictures import CLASSES
from studies import study


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_absent_classes_tokens_stay_bit_equal(tiny, pictures, optimizer):
    settings = {"training.optimizer": optimizer, "training.weight_decay": 0.1}
    learner = make_learner(tiny, study("capt", settings))
    state, received = trained(learner, samples_of(pictures, ["amber", "green"]))
    before, after = received.prompts["class_tokens"], state.prompts["class_tokens"]
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [False, True] * 2
    for name in ("general", "mapper", "mapper_down"):
        assert not torch.equal(received.prompts[name], state.prompts[name])


def test_momentum_rests_while_a_class_is_out_of_the_batch():
    tokens = torch.zeros(2, 1, requires_grad=True)
    optimizer, path = torch.optim.SGD([tokens], lr=1, momentum=0.5), []
    for rows in ([True, True], [True, False], [True, True]):
        tokens.grad = torch.ones(2, 1)
        _step(optimizer, {"tokens": tokens}, {"tokens": torch.tensor(rows)})
        path.append(tokens[:, 0].tolist())
    assert path == [[-1, -1], [-2.5, -1], [-4.25, -2.5]]


def test_the_prior_enters_the_class_aware_loss_only(tiny, pictures):
    learner = make_learner(tiny, study("capt", {"training.prior_weight": 0}))
    samples, prior = samples_of(pictures, every=30), [0.7, 0.2, 0.09, 0.01]
    batch, even = batch_of(learner, samples), first_round(learner, samples)
    state = learner.begin(None, even)
    change = losses_of(learner, state, batch, first_round(learner, samples, prior=prior))
    change -= losses_of(learner, state, batch, even)
    logits = learner.classifier(state.prompts, CLASSES)(samples)
    adjusted = logits + torch.tensor(prior).log()
    torch.testing.assert_close(change, (logits.log_softmax(1) - adjusted.log_softmax(1)).diag())


@pytest.mark.parametrize(("rank", "size"), [(8, 32 * 8 + 2 * 8 * 64), ("dense", 2 * 32 * 64)])
def test_the_mapper_makes_visual_prompts_from_the_general_token(tiny, rank, size):
    learner = make_learner(tiny, study("capt", {"capt.mapper_rank": rank, "capt.visual_depth": 2}))
    prompts = learner.first_prompts()
    assert sum(value.numel() for name, value in prompts.items() if "mapper" in name) == size
    doubled = learner._visual(prompts | {"general": 2 * prompts["general"]})
    assert doubled.shape == (1, 2, 1, 64)
    torch.testing.assert_close(doubled, 2 * learner._visual(prompts))


def test_class_tokens_follow_their_name_into_another_class_list(tiny, pictures):
    learner, samples = make_learner(tiny, study("capt")), samples_of(pictures, every=10)
    prompts = trained(learner, samples)[0].prompts
    usual = learner.classifier(prompts, CLASSES)(samples)
    other = learner.classifier(prompts, ["unseen", "green", "amber"])(samples)
    torch.testing.assert_close(other[:, 1:], usual[:, [2, 0]], atol=1e-4, rtol=0)
