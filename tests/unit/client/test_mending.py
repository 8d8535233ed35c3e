"""A site's damaged records are rebuilt aloud, or one command goes on. No budget comes back."""

import shutil

import pytest

from commands import fedprompt
from fedprompt import api
from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.policy import Policy
from fedprompt.client.gate.repair import Records
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.common.observer import Observer
from learning import samples_of
from sites import Visit
from studies import study

PRIVATE = {"privacy.epsilon": 4, "rounds": 3, "training.batch_size": 6}
DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:30]),
    "zeroed": lambda path: path.write_bytes(bytes(len(path.read_bytes()))),
    "deleted": lambda path: path.unlink(),
}

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


@pytest.fixture(scope="module")
def used(tiny, pictures, tmp_path_factory):
    """After a size, a histogram, a repeated reply and a repeated round."""
    folder = tmp_path_factory.mktemp("used")
    api.provision(folder / "kits", hosts=["localhost"], port=9092, sites=["north"])
    samples, rules = samples_of(pictures, every=10), {"min_train_images": 1, "min_count": 1}
    site = Visit(tiny, folder / "state", samples, study("capt", PRIVATE), **rules)
    site.hello(), site.hello()
    SiteState(site.folder).claim("north", Observer())
    shutil.copy(site.folder / "privacy.json", folder / "backup.json")
    for number, base, shift in ((1, 0, 0), (1, 0, 0), (1, 0, 0.1), (2, 1, 0)):
        site.train(number, base, shift)
    return folder


@pytest.fixture
def state(used, tmp_path):
    return shutil.copytree(used / "state", tmp_path / "state")


def mended(state):
    records = Records(state, Policy(), Observer())
    records.repair()
    return records


def audited_after_a_loss(state):
    with pytest.raises(api.RunError, match="may have lost lines") as failure:
        api.audit(state)
    return api.audit(state, expect=str(failure.value)[-64:])


@pytest.mark.parametrize("damage", [*DAMAGES, "restored"])
def test_the_ledger_is_rebuilt_exactly_and_the_log_says_so(used, state, damage):
    running, ledger = mended(state), Ledger.read(state)
    assert (running.repairs, len(ledger.charges())) == ([], 5)
    DAMAGES.get(damage, lambda path: shutil.copy(used / "backup.json", path))(
        state / "privacy.json"
    )
    running.repair_if_changed()
    assert Ledger.read(state) == ledger
    (repair,) = api.audit(state).repairs
    assert "privacy.json was" in repair
    assert len(list(state.glob("privacy.json.damaged-*"))) == (damage != "deleted")


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_logs_end_is_rebuilt_and_the_log_says_so(state, damage):
    lines = api.audit(state).lines
    DAMAGES[damage](state / "audit-end.json")
    mended(state)
    found = audited_after_a_loss(state)
    assert (found.lines, len(found.repairs)) == (lines + 1, 1)


def test_where_both_are_damaged_it_takes_one_command_and_nothing_is_deleted(state):
    ledger, log = Ledger.read(state), state / "audit.jsonl"
    log.write_bytes(broken := log.read_bytes().replace(b'"out"', b'"OUT"', 1))
    (state / "privacy.json").write_text("{")
    with pytest.raises(api.InputError, match=rf"privacy\.json .* fedprompt repair {state}$"):
        mended(state)
    assert (state / "privacy.json").read_text() == "{"
    assert "may show too little" in fedprompt("repair", state).stdout
    assert [path.read_bytes() for path in state.glob("audit.jsonl.damaged-*")] == [broken]
    assert Ledger.read(state) == ledger
    assert (mended(state).repairs, api.repair(state)) == ([], [])
    assert len(api.audit(state).repairs) == 2


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("lost", ["audit.jsonl", "audit*"])
def test_losing_the_ledger_with_the_log_gives_no_fresh_budget(state, lost, is_running):
    running = mended(state)
    for path in (state / "privacy.json", *state.glob(lost)):
        path.unlink()
    for _ in range(2):
        with pytest.raises(api.InputError, match="fedprompt repair"):
            running.repair_if_changed() if is_running else mended(state)
    assert "may show too little: epsilon 0" in api.repair(state)[-1]
    assert mended(state).repairs == []


def test_a_log_that_is_gone_does_not_begin_anew_in_silence(state):
    running, ledger = mended(state), Ledger.read(state)
    for path in state.glob("audit*"):
        path.unlink()
    running.repair_if_changed()
    assert "audit.jsonl was missing" in audited_after_a_loss(state).repairs[0]
    assert Ledger.read(state) == ledger


@pytest.mark.parametrize("kind", [b"HelloQuery", b"TrainQuery", b"Query"])
def test_repair_charges_what_it_can_price_without_the_requests(state, kind):
    ledger, log = Ledger.read(state), state / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(kind, b"lost"))
    (state / "privacy.json").write_text("{")
    api.repair(state)
    assert Ledger.read(state).charges() == ([] if kind == b"Query" else ledger.charges())
    assert mended(state).repairs == []


def test_repair_keeps_the_charges_that_only_the_ledger_still_has(state):
    ledger, log = Ledger.read(state), state / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"in"', b'"IN"', 1))
    Ledger(studies={"other": next(iter(ledger.studies.values()))}).write(state)
    api.repair(state)
    assert Ledger.read(state).charges() == 2 * ledger.charges()
    assert Ledger.read(state).epsilon > ledger.epsilon


def test_a_ledger_of_a_later_release_is_left_alone(state):
    (state / "privacy.json").write_text('{"format": 3}')
    with pytest.raises(api.InputError, match="Upgrade fedprompt"):
        api.repair(state)
    assert not list(state.glob("*.damaged-*"))


@pytest.mark.parametrize("damage", ["emptied", "cut", "zeroed"])
def test_the_sites_own_files_are_rebuilt_or_name_the_way_on(used, state, damage):
    site = SiteState(state)
    site.policy(None)
    for name in ("site.json", "policy.toml"):
        DAMAGES[damage](state / name)
    (state / "health.json").write_text("[")
    with pytest.raises(api.InputError, match="Starting the site writes it anew"):
        site.status()
    site.claim("north", Observer())
    assert (site.status()["site"], site.status()["joined"]) == ("north", False)
    with pytest.raises(api.InputError, match=r"policy\.toml.*--policy strict"):
        site.policy(None)
