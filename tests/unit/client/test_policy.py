import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.policy import POLICY_NAME, PRESETS, Policy, read_policy
from fedprompt.common.errors import InputError
from fedprompt.common.wire.messages import Rule
from learning import samples_of
from sites import Visit
from studies import METHODS, ROOT, study

PRIVATE = {"privacy.epsilon": 2}
# The rule, a value that declines and one that agrees, and the study. The site has 3 images a class.
RULES = [
    ("methods", ["fedmap"], ["fedmap", "capt"], {}),
    ("backbones", ["vit-minilm"], ["tiny"], {}),
    ("max_values", 100, 10**5, {}),
    ("min_train_images", 13, 12, {}),
    ("label_counts", False, True, {}),
    ("label_counts", False, True, PRIVATE),
    ("min_count", 13, 12, PRIVATE),
    ("max_epsilon", 1000, None, {}),
    ("max_epsilon", 1.9, 2, PRIVATE),
    ("total_epsilon", 1000, None, {}),
    ("total_epsilon", 1.9, 2, PRIVATE),
    ("max_delta", 1e-6, 1e-5, PRIVATE),
    ("masking", True, False, {}),
]


@pytest.fixture
def visit(tiny, pictures, tmp_path):
    samples = samples_of(pictures, every=10)
    return lambda chosen, **rules: Visit(tiny, tmp_path, samples, chosen, **rules)


@pytest.mark.usefixtures("true_size")
@pytest.mark.parametrize(("rule", "declining", "agreeing", "settings"), RULES)
def test_each_rule_declines_every_kind_of_request(visit, rule, declining, agreeing, settings):
    chosen, demand = study("capt", settings), {"max_epsilon": 8} if rule == "max_delta" else {}
    site = visit(chosen, **{rule: declining}, **demand)
    assert {site.hello(), site.train(), site.evaluate()} == {f"declined:{rule}"}
    assert f"Declined by the rule {rule}" in (site.folder / "site.log").read_text()
    assert visit(chosen, **{rule: agreeing}, **demand).hello()[0].site == "north"


def test_every_rule_is_tested():
    """Or else by name in the tests of whole studies and sites."""
    others = "".join(path.read_text() for path in (ROOT / "tests/integration").rglob("*.py"))
    rules = {*Policy.model_fields, *Rule} - {"format", *(rule for rule, *_ in RULES)}
    assert [rule for rule in rules if rule not in others] == []


def test_a_stored_reply_does_not_pass_a_policy_that_came_later(visit):
    assert visit(study("promptfl")).train()[0].round == 1
    assert visit(study("promptfl"), max_epsilon=8).train() == "declined:max_epsilon"


@pytest.mark.parametrize(
    ("rules", "counts"), [({"label_counts": False}, None), ({"min_count": 4}, (4, 4, 4, 4))]
)
def test_a_method_that_can_do_without_counts_gets_scores_alone(visit, rules, counts):
    open_site, closed = visit(study("fedmap"), min_count=1), visit(study("fedmap"), **rules)
    assert open_site.hello()[0].label_counts == (3, 3, 3, 3)
    assert closed.hello()[0].label_counts == counts
    right = sum(
        n for true, guess, n in open_site.evaluate()[0].confusion("global").cells if true == guess
    )
    reply = closed.evaluate()[0]
    assert (reply.confusions, reply.scores["global"]["accuracy"]) == (None, round(right / 12, 2))


@given(
    st.builds(
        Policy,
        methods=st.none() | st.lists(st.sampled_from(METHODS)),
        backbones=st.none() | st.lists(st.sampled_from(["tiny", 'hf-hub:ü/"x"', "A:b"])),
        max_values=st.none() | st.integers(1, 10**12),
        label_counts=st.booleans(),
        max_epsilon=st.none() | st.floats(0.1, 1000),
        max_delta=st.floats(1e-12, 0.01),
    )
)
def test_a_written_policy_reads_back(tmp_path_factory, policy):
    policy.write(tmp_path_factory.getbasetemp())
    assert read_policy(tmp_path_factory.getbasetemp() / POLICY_NAME) == policy


def test_the_rules_examples_make_a_policy_that_is_stored_with_plain_comments(tmp_path):
    examples = {rule: field.examples[0] for rule, field in Policy.model_fields.items()}
    Policy(**examples | {"roster": "0" * 64}).write(tmp_path)
    text = (tmp_path / POLICY_NAME).read_text(encoding="ascii")
    assert "# If true, each study waits until a person has approved it.\napproval = true" in text
    assert "at most this epsilon for one study" in text and "docs/" not in text


def test_a_policy_may_be_typed_loosely(tmp_path):
    text = 'Methods = ["FedMAP"]\r\nbackbones = ["Tiny"]\r\nmin-count = "5"\r\nmax_values = "Any"'
    (path := tmp_path / "ours.toml").write_text(text, encoding="utf-16")
    assert read_policy(path) == Policy(methods=["fedmap"], backbones=["tiny"], min_count=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_epsilom = 3", "Did you mean 'max_epsilon'"),
        ('methods = "capt"', "list in square brackets"),
        ('methods = ["fed avg"]', "the methods installed here are promptfl"),
        ("min_count = 0", "min_count = 0: it should be greater than 0"),
        ("min_count = true", "not a true-or-false"),
        ("max_epsilon = inf", "finite"),
        ("max_epsilon = 8\ntotal_epsilon = 4", "below max_epsilon"),
        ("min_count = 5\nmin-count = 1", "given twice"),
        ("format = 2", "has format 2"),
        ("# nothing", "holds no rules"),
    ],
)
def test_a_mistake_in_a_policy_is_named(tmp_path, text, message):
    (path := tmp_path / "ours.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_policy(path)


def test_a_site_keeps_its_policy_until_it_is_given_another(tmp_path):
    state = SiteState(tmp_path)
    assert state.policy(None) == Policy(min_train_images=10, label_counts=True, max_epsilon=None)
    assert state.policy(read_policy("Strict")) == state.policy(None) == PRESETS["strict"]
    with pytest.raises(InputError, match="not a file, nor one of: default, strict"):
        read_policy("strickt")
