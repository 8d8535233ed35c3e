import json
import socket
from contextlib import ExitStack
from datetime import datetime
from statistics import fmean
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from commands import fedprompt
from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import LOOPBACK
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.deployment.coordinator import Coordinator
from fedprompt.server.monitoring.collector import RunsCollector
from fedprompt.server.run_folder import RunFolder
from ports import free_port
from records import HOSTILE, edited, renamed, with_counts_in_round_2
from studies import PAPERS, Federation


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def parsed(text):
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def select(metric, *by, **labels):
        """The one value, or the values by the labels `by`."""
        found = {
            tuple(s.labels[key] for key in by) if len(by) != 1 else s.labels[by[0]]: s.value
            for s in samples
            if s.name == f"fedprompt_{metric}" and labels.items() <= s.labels.items()
        }
        return found if by else found.get(())

    select.samples = samples
    return select


def scrape(source):
    collector = source if isinstance(source, RunsCollector) else RunsCollector(source, Observer())
    return parsed(generate_latest(collector).decode())


def state(source):
    (current,) = (name for name, value in scrape(source)("study_state", "state").items() if value)
    return current


@pytest.mark.parametrize("method", PAPERS)
def test_the_values_are_those_of_the_records(runs, method):
    rounds, value = RunFolder(runs / method).rounds(), scrape(runs / method)
    last = rounds[-1]
    assert value("rounds_total", study=method) == 3
    plain = {
        "round_duration_seconds": "seconds",
        "sites_invited": "invited",
        "sites_accepted": "accepted",
        "training_loss": "loss",
        "upload_values": "upload_values",
        "round_sent_bytes": "bytes_sent",
        "round_received_bytes": "bytes_received",
    }
    assert {key: value(metric) for metric, key in plain.items()} == {
        key: last[key] for key in plain.values()
    }
    for way in ("sent", "received"):
        assert value(f"{way}_bytes_total") == sum(line[f"bytes_{way}"] for line in rounds)
    validation = last["validation"]
    for model, scores in (("global", validation), ("personal", validation["personal"])):
        names = ("accuracy", "balanced_accuracy", "macro_f1", "head", "mid", "tail")
        expected = {name: scores[name] for name in names if scores[name] is not None}
        assert value("validation_score_ratio", "score", model=model) == expected
        recalls = {name: each["recall"] for name, each in scores["per_class"].items()}
        assert value("class_recall_ratio", "class", model=model) == recalls
        assert value("site_validation_score_ratio", "site", model=model, score="macro_f1") == {
            name: site["validation"][model]["macro_f1"] for name, site in last["sites"].items()
        }
    curve = {str(line["round"]): line["validation"]["balanced_accuracy"] for line in rounds}
    assert value("curve_balanced_accuracy_ratio", "round", model="global") == curve
    assert value("best_validation_score_ratio", score="balanced_accuracy") == max(curve.values())
    assert value("site_training_loss", "site") == {n: s["loss"] for n, s in last["sites"].items()}
    zero_shot = RunFolder(runs / method).summary()["zero_shot_accuracy"]
    assert value("test_score_ratio", model="zero_shot", score="accuracy") == zero_shot
    assert value("privacy_epsilon") is None


def test_each_methods_own_values(runs):
    value = scrape(runs)
    details = {m: [line["method"] for line in RunFolder(runs / m).rounds()] for m in PAPERS}
    draws = {str(g): sum(each["text"]["draws"][g] for each in details["fedmgp"]) for g in range(5)}
    assert value("fedmgp_draws_total", "group", study="fedmgp", modality="text") == draws
    similarity = value("fedmgp_similarity", "modality", study="fedmgp")
    assert similarity == {name: each["similarity"] for name, each in details["fedmgp"][-1].items()}
    for kind, clusters in details["capt"][-1]["clusters"].items():
        assert value("capt_site_cluster", "site", study="capt", clustering=kind) == clusters
        assert (
            sum(value("capt_cluster_sites", "cluster", study="capt", clustering=kind).values()) == 4
        )
    assert value("capt_period_rounds", study="capt") == details["capt"][-1]["period"]
    for name, mean in details["fedmap"][-1].items():
        assert value(f"fedmap_{name}", "study") == {"fedmap": mean}


def test_trouble_and_privacy_show(runs):
    value = scrape(runs / "troubled/fedmap")
    assert value("site_status", "site", "status").keys() == {
        ("east", "declined:max_epsilon"),
        ("site-1", "ok"),
        ("site-2", "ok"),
        ("site-3", "not-finite"),
        ("site-4", "no-reply"),
        ("west", "not-connected"),
    }
    silent = {
        site: rounds for site, rounds in value("site_silent_rounds", "site").items() if rounds
    }
    assert silent == {"site-4": 2, "west": 3}
    first, _, last = RunFolder(runs / "troubled/fedmap").rounds()
    heard = value("site_last_heard_timestamp_seconds", "site")
    for site, line in (("site-4", first), ("site-3", last)):
        assert heard[site] == datetime.fromisoformat(line["finished"]).timestamp()
    assert "west" not in heard
    counts = ("answered", "late", "absent", "declined", "clipped", "without_counts")
    assert [value(f"sites_{name}") for name in counts] == [3, 1, 1, 1, 1, 1]
    assert value("updates_refused_total", "reason") == {"no-reply": 2, "not-finite": 2}
    assert value("sites_not_admitted", reason="declined:max_epsilon") == 1
    assert value("updates_clipped_total") == value("site_updates_clipped_total", site="site-1") == 3
    assert (value("privacy_epsilon"), value("site_privacy_epsilon", site="site-1")) == (1.5, 0.75)
    assert value("training_loss") is None


def test_a_real_strict_study_shows_its_protection(strict_run):
    value, summary = scrape(strict_run), RunFolder(strict_run).summary()
    assert (value("privacy_epsilon"), value("privacy_epsilon_budget")) == (summary["epsilon"], 8)
    counts = ("sites_declined", "sites_without_counts", "updates_clipped_total", "training_loss")
    assert list(map(value, counts)) == [2, 0, 6, None]
    assert value("validation_score_ratio", "basis").keys() == {"site-mean"}
    own = [site["global"] for site in summary["sites"].values()]
    mean = fmean([each["accuracy"] for each in own], [each["images"] for each in own])
    assert value("test_score_ratio", "basis", model="global", score="accuracy") == {
        "site-mean": pytest.approx(mean)
    }


def test_counts_that_come_and_go_do_not_make_the_curve(runs, tmp_path):
    run = edited(runs / "fedmap", tmp_path / "run", with_counts_in_round_2)
    means = {
        str(line["round"]): fmean(
            site["validation"]["global"]["balanced_accuracy"] for site in line["sites"].values()
        )
        for line in RunFolder(run).rounds()
    }
    value, score = scrape(run), {"score": "balanced_accuracy"}
    assert value("curve_balanced_accuracy_ratio", "round", model="global") == means
    assert value("best_validation_score_ratio", "basis", **score) == {
        "site-mean": max(means.values())
    }
    assert value("validation_score_ratio", model="global", **score) == means["3"]


def test_a_decline_stands_until_the_site_trains_and_is_heard_only_once(runs, tmp_path):
    def declining(study, rounds, summary):
        study["rounds"] = 4
        rounds[0]["refused"] = {"site-1": "declined:total_epsilon"}
        for line in rounds:
            del line["sites"]["site-1"]["examples"]
            line["not_admitted"] = {"east": "declined:methods"}
            line["finished"] = f"1970-01-01T00:00:0{line['round']}+00:00"

    value = scrape(edited(runs / "capt", tmp_path / "run", declining))
    assert value("sites_declined") == 2
    assert value("site_status", "status", site="site-1") == {"declined:total_epsilon": 1}
    heard = value("site_last_heard_timestamp_seconds", "site")
    assert (heard["east"], heard["site-1"]) == (1, 3)


def test_a_private_study_shows_as_one_before_its_first_round(pictures, tmp_path):
    Federation(tmp_path / "run", pictures, "promptfl", {"privacy.epsilon": 3})
    value = scrape(tmp_path)
    assert (value("privacy_epsilon"), value("privacy_epsilon_budget")) == (None, 3)


def test_a_large_study_is_capped_and_keeps_what_needs_a_look(large_run):
    value, last = scrape(large_run), RunFolder(large_run).rounds()[-1]
    assert len(value.samples) < 1200
    assert (len(value("site_status", "site")), value("sites_omitted")) == (50, 450)
    assert value("site_silent_rounds", site="site-500") == 60
    recalls = sorted(each["recall"] for each in last["validation"]["per_class"].values())
    assert sorted(value("class_recall_ratio", "class", model="global").values()) == recalls[:50]
    assert value("classes_omitted") == len(recalls) - 50
    rounds = value("curve_balanced_accuracy_ratio", "round").keys()
    assert rounds == {str(number) for number in range(2, 61, 2)}


def test_names_stay_text_and_no_label_holds_a_path(runs, tmp_path):
    run = edited(runs / "capt", tmp_path / "runs" / "a\udcff", renamed)
    value = scrape(run.parent)
    assert value("class_images", "class").keys() == set(HOSTILE)
    assert value("site_status", "site").keys() == set(HOSTILE)
    assert value("study_info", "study", "backbone").keys() == {("a\\udcff", "local-dir")}
    assert "Quillfeather" not in str(value.samples)


def test_a_study_is_followed_round_by_round(pictures, tmp_path):
    federation = Federation(tmp_path / "run", pictures, "promptfl", {"rounds": 2})
    collector, seen = RunsCollector(tmp_path, Observer()), []

    class Watcher(Observer):
        def round_finished(self, record):
            seen.append((state(collector), scrape(collector)("rounds_total")))

    assert state(collector) == "stopped"
    with federation.folder.locked():
        federation.run(Watcher())
    assert seen == [("running", 1), ("running", 2)]
    assert state(collector) == "finished"


def test_a_study_that_fails_before_its_first_round_says_who_was_left_out(pictures, tmp_path):
    settings = {"rounds": 1, "min_sites": 4}
    federation = Federation(tmp_path / "run", pictures, "promptfl", settings)

    def drop(partition, request, reply):
        if partition == 0 and request.metadata.message_type == "train":
            del reply.content["body"]
        return reply

    federation.grid.tamper = drop
    with pytest.raises(RunError):
        federation.run()
    assert state(tmp_path) == "failed"
    assert list(scrape(tmp_path)("site_status", "site")) == ["site-1"]
    federation.reconnect(1)
    federation.run()
    assert state(tmp_path) == "finished"


def test_a_deployed_study_tells_whom_it_waits_for(runs, tmp_path):
    folder = RunFolder(edited(runs / "capt", tmp_path / "run", lambda *records: None))
    ControlFiles(tmp_path).report("run", state="running", waiting_for=["site-2", "east"])
    with folder.locked():
        awaited = scrape(tmp_path)("site_awaited", "site")
    assert {site for site, flag in awaited.items() if flag} == {"site-2", "east"}
    assert state(tmp_path) == "interrupted"


@pytest.mark.parametrize("damage", ["{", "[]", json.dumps({"round": 1})])
def test_a_damaged_run_hides_no_other_and_is_noted_once(runs, tmp_path, damage):
    for name in ("bad", "good"):
        edited(runs / "capt", tmp_path / name, lambda *records: None)
    (tmp_path / "bad/rounds.jsonl").write_text(damage)
    collector = RunsCollector(tmp_path, observer := Notes())
    for _ in range(2):
        value = scrape(collector)
        assert value("study_state", "study", state="unreadable") == {"bad": 1, "good": 0}
        assert value("rounds_total", "study") == {"good": 3}
    assert len(observer.notes) == 1


def test_the_coordinator_serves_them_on_loopback_and_shrugs_at_a_taken_port(runs):
    port, observer = free_port(), Notes()
    kit = SimpleNamespace(port=port + 1)
    with ExitStack() as held:
        for _ in range(2):
            Coordinator(kit, runs, "0.0.0.0", observer, port)._serve_metrics(held)
        text = httpx.get(f"http://{LOOPBACK}:{port}/metrics", trust_env=False).text
    assert parsed(text)("rounds_total", study="capt") == 3
    assert observer.notes[0] == f"Serving metrics on http://{LOOPBACK}:{port}/metrics"
    assert observer.notes[1].endswith("Going on without metrics.")


def test_monitor_refuses_a_taken_port_and_a_missing_folder(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        for folder, message in ((tmp_path, "Cannot serve"), (tmp_path / "none", "not a folder")):
            result = fedprompt("monitor", folder, "--port", port)
            assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
            assert message in result.stderr
