"""`rounds.jsonl` is appended to and followed, and a crash in between loses nothing."""

import json
import shutil
from dataclasses import replace

import pytest

from fedprompt.common.errors import DamagedError
from fedprompt.common.observer import Observer
from fedprompt.server import history
from fedprompt.server.deployment.spares import repair_run
from fedprompt.server.monitoring.collector import RunsCollector
from fedprompt.server.round_log import RoundLog
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.tally import rounds_since, tally

TEARS = {
    "cut": lambda line: line[:40],
    "no line end": lambda line: line[:-1],
    "zeros": lambda line: bytes(len(line)),
    "only its end": lambda line: bytes(40) + line[40:],
    "not begun": lambda line: b"",
}


@pytest.fixture
def folder(runs, tmp_path):
    """A study under way, with five rounds."""
    copy = RunFolder(shutil.copytree(runs / "fedmgp", tmp_path / "run"))
    go_on(copy)
    go_on(copy)
    return copy


def go_on(folder, **changes):
    last = folder.checkpoint()
    record = last.record | {"round": last.round + 1, "clipped": [], "refused": {}} | changes
    folder.commit(folder.info(), replace(last, round=last.round + 1, record=record))
    repair_run(folder, Observer())


def numbers(rounds):
    return [record["round"] for record in rounds]


def test_a_round_and_its_watchers_read_no_earlier_line(folder, monkeypatch):
    collector, parse, parsed = RunsCollector(folder.path, Observer()), RoundLog.parse, []
    with folder.locked():
        tally(folder), collector.collect()
        inodes = [path.stat().st_ino for path in folder.path.rglob("rounds.jsonl")]
        monkeypatch.setattr(RoundLog, "lines", lambda _: pytest.fail("it was read whole"))
        monkeypatch.setattr(RoundLog, "parse", lambda log, x: parsed.extend(x) or parse(log, x))
        go_on(folder)
        assert numbers(rounds_since(folder, 5)) == [6]
        (total,) = (each for each in collector.collect() if each.name == "fedprompt_rounds")
    assert total.samples[0].value == tally(folder).completed == 6
    assert {*numbers(map(json.loads, parsed))} == {6}
    copies = list(folder.path.rglob("rounds.jsonl"))
    assert [path.stat().st_ino for path in copies] == inodes
    assert copies[0].read_bytes() == copies[1].read_bytes()


@pytest.mark.parametrize("tear", TEARS.values(), ids=TEARS)
def test_a_torn_last_line_is_left_out_and_written_again(folder, tear):
    whole = folder.rounds_path.read_bytes()
    *earlier, last = whole.splitlines(keepends=True)
    for path in folder.path.rglob("rounds.jsonl"):
        path.write_bytes(b"".join(earlier) + tear(last))
    restarted = RunFolder(folder.path)
    assert numbers(restarted.rounds())[:4] == [1, 2, 3, 4]
    assert rounds_since(restarted, 0) == restarted.rounds()
    repair_run(restarted, Observer())
    assert restarted.require_resumable() == 5
    restarted.publish(restarted.info(), restarted.checkpoint())
    assert folder.rounds_path.read_bytes() == whole
    go_on(restarted)
    assert numbers(rounds_since(restarted, -3)) == [4, 5, 6]
    assert not list(folder.path.glob("*.damaged-*"))


def test_a_finished_run_that_is_cut_short_is_damaged(runs, tmp_path):
    folder = RunFolder(shutil.copytree(runs / "fedmgp", tmp_path / "run"))
    folder.rounds_path.write_bytes(folder.rounds_path.read_bytes()[:-40])
    for read in (RunFolder.rounds, tally):
        with pytest.raises(DamagedError, match=r"rounds\.jsonl"):
            read(folder)


def test_damage_between_two_rounds_is_noticed_and_mended(folder):
    assert tally(folder).completed == 5
    folder.rounds_path.write_bytes(folder.rounds_path.read_bytes()[9:])
    for _ in range(2):
        with pytest.raises(DamagedError):
            tally(folder)
    go_on(folder)
    go_on(folder)
    assert numbers(rounds_since(folder, 0)) == numbers(folder.rounds()) == [*range(1, 8)]
    assert len(list(folder.path.glob("rounds.jsonl.damaged-*"))) == 1


def test_a_spare_copy_that_is_lost_is_made_again(folder):
    (spare := folder.path / ".spares/rounds.jsonl").unlink()
    go_on(folder)
    assert spare.read_bytes() == folder.rounds_path.read_bytes()


def test_the_tally_carries_over_from_poll_to_poll(folder):
    clipped = tally(folder).clipped_updates
    go_on(folder, refused={"east": "declined:methods"}, clipped=["site-1"])
    assert tally(folder).declined == {"east": "methods"}
    go_on(folder, clipped=["site-1"])
    found = tally(folder)
    assert (found.declined, found.clipped_updates) == ({"east": "methods"}, clipped + 2)
    assert found.last == folder.rounds()[-1]


def test_a_scrape_adds_up_only_new_rounds_and_equals_a_first_one(folder, monkeypatch):
    collector, left_out, added = RunsCollector(folder.path, Observer()), history.left_out, []
    monkeypatch.setattr(history, "left_out", lambda each: added.append(each) or left_out(each))

    def newly_added():
        added.clear()
        found, seen = collector.collect(), numbers(added)
        assert found == RunsCollector(folder.path, Observer()).collect()
        return seen

    withheld = folder.checkpoint().record["validation"] | {"without_counts": ["site-1"]}
    with folder.locked():
        assert newly_added() == [1, 2, 3, 4, 5]
        go_on(folder, refused={"east": "declined:methods"}, clipped=["site-1"], epsilon=2)
        assert newly_added() == [6]
        go_on(folder, validation=withheld, epsilon=1)  # The curve turns to the sites' means.
        folder.write_failure("Too few.", {"site-2": "no-reply"})
        assert newly_added() == [7]
        folder.forget_failure()
        assert newly_added() == []
        folder.rounds_path.write_bytes(b"".join(folder.round_log.lines()[:2]))
        assert newly_added() == [1, 2]
