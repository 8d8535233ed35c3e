import hashlib
import json
import re

import pytest
from flwr.app import RecordDict
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedprompt.api import audit
from fedprompt.cli.main import app
from fedprompt.client.gate.audit import _held
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.files import storage
from fedprompt.common.glossary import explain_content
from fedprompt.common.queries.greeting import Hello
from fedprompt.common.wire.messages import FailureReply
from learning import samples_of
from sites import Visit
from studies import study


@pytest.fixture
def site(tiny, pictures, tmp_path):
    return Visit(tiny, tmp_path, samples_of(pictures, every=10), study("fedmap"))


def add(folder, lines=1):
    log = AuditLog(folder)
    for _ in range(lines):
        log.record("out", None, FailureReply(failure="site-error"), {})
    return log


def test_every_message_in_and_out_has_its_line(site):
    site.policy = site.policy.model_copy(update={"min_count": 1})
    site.hello()
    reply, upload = site.train()
    site.evaluate()
    assert site.send(RecordDict(), "query", Hello) == "wrong-protocol"
    entries = list(AuditLog(site.folder).verified())
    assert [entry["direction"] for entry in entries] == ["in", "out"] * 4
    assert [entry["kind"] for entry in entries[-2:]] == ["unreadable", "FailureReply"]
    sent, digest = entries[3], hashlib.sha256(upload["visual"].tobytes()).hexdigest()
    assert sent["tensors"] == {"visual": {"shape": [*upload["visual"].shape], "sha256": digest}}
    assert (sent["study"], sent["round"], sent["scalars"]) == ("study", 1, reply.model_dump())

    shown = CliRunner().invoke(app, ["audit", str(site.folder)]).stdout
    assert f"sent 3 messages, whose lists held {upload['visual'].size:,} numbers" in shown
    assert "exact label counts: in 1 message\n" in shown
    assert "confusion counts: How often each true class" in shown
    assert "  Prompts: The numbers that a study trains." in shown
    summed = json.loads(CliRunner().invoke(app, ["audit", str(site.folder), "--json"]).stdout)
    assert (summed["lines"], summed["studies"][0]["contents"]["confusion counts"]) == (8, 1)


@pytest.mark.parametrize("kind", ["Hello", "KeyReply", "SurveyReply", "TrainReply", "SumReply"])
@pytest.mark.parametrize("epsilon", [None, 1])
def test_all_that_an_audit_can_list_is_explained(kind, epsilon):
    class Everything(dict):
        """Has any field that is asked for."""

        def get(self, key, default=None):
            return epsilon if key in ("epsilon", "noise") else self

        def __bool__(self):
            return True

    names = "counts sums gram weighted_squares losses images signals histogram squares risks"
    tensors = {name: {"shape": [2]} for name in names.split()}
    for each in (kind, "ScoreReply"):
        entry = {"kind": each, "scalars": Everything(alone=1), "tensors": tensors}
        for what in _held(entry, is_older=False):
            assert explain_content(what) == explain_content(f"masked {what}") != ""


def test_nothing_leaves_that_could_not_be_logged(site, monkeypatch):
    record = AuditLog.record

    def full_disk(log, direction, *rest):
        if direction == "out":
            raise OSError
        record(log, direction, *rest)

    monkeypatch.setattr(AuditLog, "record", full_disk)
    assert site.train() == "state-unavailable"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    log = add(tmp_path_factory.mktemp("audit"), 4)
    return log, log.path.read_bytes()


@given(st.data())
def test_any_changed_byte_is_detected(written, data):
    log, content = written
    changed = bytearray(content)
    changed[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    log.path.write_bytes(changed)
    with pytest.raises(RunError, match="not intact"):
        list(log.verified())


@pytest.mark.parametrize("kept", ["123", "013", "012", "", "0213", "01123", "01233"])
def test_a_removed_or_moved_line_is_detected_even_after_the_site_has_gone_on(tmp_path, kept):
    log = add(tmp_path, 4)
    lines = log.path.read_bytes().splitlines(keepends=True)
    log.path.write_bytes(b"".join(lines[int(index)] for index in kept))
    for _ in range(3):
        with pytest.raises(RunError, match="not intact"):
            audit(tmp_path)
        add(tmp_path)


def test_a_log_that_was_replaced_whole_lacks_the_hash_noted_earlier(tmp_path):
    add(tmp_path, 2)
    noted = audit(tmp_path).last_hash
    add(tmp_path)
    assert audit(tmp_path, expect=noted).lines == 3
    (tmp_path / "audit-end.json").unlink()
    with pytest.raises(RunError, match=r"audit-end\.json is missing"):
        audit(tmp_path)
    (tmp_path / "audit.jsonl").unlink()
    with pytest.raises(InputError, match="has no audit log"):
        audit(tmp_path)
    add(tmp_path, 3)
    with pytest.raises(RunError, match="no line with the hash"):
        audit(tmp_path, expect=noted)
    with pytest.raises(InputError, match="not a hash"):
        audit(tmp_path, expect=noted[:12])


@pytest.mark.usefixtures("true_size")
@pytest.mark.parametrize("loss", ["deleted", "restored from a backup"])
def test_a_ledger_that_lost_charges_is_reported_even_after_the_site_has_gone_on(site, loss):
    site.study, ledger = study("capt", {"privacy.epsilon": 8}), site.folder / "privacy.json"
    site.hello()
    backup = ledger.read_bytes()
    for _ in range(2):
        site.hello()
        spent = site.train()[0].epsilon
    shown = CliRunner().invoke(app, ["audit", str(site.folder)]).stdout
    printed = [float(text) for text in re.findall(r"epsilon (\S+) at", shown)]
    assert [spent <= value < spent + 0.01 for value in printed] == [True, True]

    ledger.unlink()
    if loss != "deleted":
        ledger.write_bytes(backup)
    for number in (2, 3):
        with pytest.raises(RunError, match="has lost charges"):
            audit(site.folder)
        assert site.train(number, base=number - 1)[0].epsilon


@pytest.mark.parametrize(("lost_bytes", "lines"), [(0, 3), (1, 2), (40, 2)])
def test_a_crash_while_writing_is_not_taken_for_tampering(tmp_path, monkeypatch, lost_bytes, lines):
    log = add(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_json", lambda *_: None)
        add(tmp_path)
    content = log.path.read_bytes()
    log.path.write_bytes(content[: len(content) - lost_bytes])
    assert audit(tmp_path).lines == lines
    add(tmp_path, 2)
    assert audit(tmp_path).lines == lines + 2
