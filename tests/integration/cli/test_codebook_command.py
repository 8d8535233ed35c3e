"""Against an endpoint on loopback that each test scripts."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import fedprompt
from fedprompt import api
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.language.codebook import open_codebook, read_codebook
from fedprompt.server.drafting import chat
from fedprompt.server.drafting.descriptions import read_reply

GOOD = {"melanoma": ["a dark, uneven patch", 'a "ragged" edge\\'], "nævus": ["a small round mole"]}


def completion(content):
    text = content if isinstance(content, str) else json.dumps(content)
    return 200, json.dumps({"model": "llama-8b", "choices": [{"message": {"content": text}}]})


def choice(content, finish_reason):
    only = {"message": {"content": content}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [only]})


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append((self.path, self.headers["authorization"], body))
        self.server.headers = self.headers
        status, text = self.server.replies.pop(0)
        if status == "silent":
            return time.sleep(1)
        with suppress(OSError):
            self.send_response(200 if status == "trickling" else status)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            for _ in range(40 if status == "trickling" else 0):
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(text.encode())
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(chat, "_FIRST_PAUSE_SECONDS", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as running:
        running.asked, running.replies = [], []
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def draft(server, out, classes=tuple(GOOD), **options):
    usual = {"modality": "dermoscopy", "endpoint": server.url, "model": "llama", "out": out}
    return api.draft_codebook(classes, **usual | options)


def test_the_command_sends_names_and_modality_alone_and_warns_of_twins(
    server, tmp_path, monkeypatch
):
    (tmp_path / "study.toml").write_text(
        'name = "secret"\nclasses = ["melanoma", "nævus", "skin_mole"]\n'
        'backbone.model = "tiny"\ndata.path = "patients"'
    )
    server.replies = [completion(GOOD | {"Skin mole": GOOD["nævus"]})]
    monkeypatch.setenv("FEDPROMPT_API_KEY", "k3y")
    result = fedprompt(
        *("codebook", tmp_path / "study.toml", "--modality", "dermoscopy", "--model", "llama"),
        *("--endpoint", server.url, "--out", tmp_path / "new/skin.toml"),
    )
    assert result.returncode == 0, result.stderr
    [(path, key, body)] = server.asked
    assert (path, key, set(body)) == ("/v1/chat/completions", "Bearer k3y", {"model", "messages"})
    question = body["messages"][0]["content"]
    assert "dermoscopy" in question and '["melanoma", "nævus", "skin mole"]' in question
    assert "secret" not in question and "patients" not in question
    warnings = [line for line in result.stdout.splitlines() if line.startswith("Warning")]
    assert len(warnings) == 1 and "'nævus' and 'skin_mole' nearly coincide" in warnings[0]


@pytest.mark.parametrize("name", ["skin.toml", "skin.json"])
def test_the_file_holds_the_reply_and_the_models_name(server, tmp_path, name):
    server.replies = [
        completion(f'<think>{{"a": 1}}</think>Here:\n```json\n{json.dumps(GOOD)}\n```')
    ]
    codebook = read_codebook(draft(server, tmp_path / name), None)
    assert codebook.descriptions == {name: tuple(texts) for name, texts in GOOD.items()}
    assert "llama (llama-8b). Not clinically reviewed" in codebook.source
    with pytest.raises(InputError, match="already exists"):
        draft(server, tmp_path / name)
    assert server.asked[0][1] is None


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((503, ""), "HTTP 503"),
        ((429, '{"error": {"message": "slow down"}}'), r"HTTP 429 \(slow down\)"),
        ((200, "<html>"), "no chat completion"),
        ((200, " " * 2**22 + completion(GOOD)[1]), "over 4 MB"),
        ((500, " " * 2**22 + "{}"), "over 4 MB"),
        (choice([7], "stop"), "no chat completion"),
        (completion("I cannot."), "no JSON object"),
        (completion({"melanoma": ["dark"]}), "no list of descriptions for 'nævus'"),
        (completion(GOOD | {"nævus": ["word " * 31, " "]}), "empty or too long"),
        (("silent", ""), "no answer within 0.4 seconds"),
        (("trickling", completion(GOOD)[1]), "no answer within 0.4 seconds"),
    ],
)
def test_a_bad_reply_is_retried_and_then_named(server, tmp_path, bad, message):
    server.replies = [bad, bad, completion(GOOD)]
    with pytest.raises(RunError, match=message):
        draft(server, tmp_path / "a.toml", retries=0, timeout=0.4)
    assert not (tmp_path / "a.toml").exists()
    assert draft(server, tmp_path / "a.toml", timeout=0.4).exists()
    assert len(server.asked) == 3


def test_a_refusal_is_not_retried_and_the_key_is_not_shown(server, tmp_path):
    server.replies = [(401, '{"error": "bad key k3y"}')]
    with pytest.raises(InputError, match=r"HTTP 401 \(bad key \.\.\.\)\. Check the API key"):
        draft(server, tmp_path / "a.toml", api_key="k3y")


@pytest.mark.parametrize("key", [None, "k3y"])
def test_nothing_of_openai_s_variables_is_sent(server, tmp_path, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "foreign")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: foreign\nX-Token: foreign")
    server.replies = [completion(GOOD)]
    draft(server, tmp_path / "a.toml", api_key=key)
    assert server.asked[0][:2] == ("/v1/chat/completions", key and f"Bearer {key}")
    assert "foreign" not in str(server.headers)
    assert server.headers["content-type"] == "application/json"


def test_a_redirect_is_not_followed(server, tmp_path):
    server.replies = [(307, ""), completion(GOOD)]
    with pytest.raises(InputError, match=r"HTTP 307\. Check --endpoint"):
        draft(server, tmp_path / "a.toml", api_key="k3y")
    assert len(server.asked) == 1


def test_an_address_keeps_its_query_and_its_password(server, tmp_path):
    server.replies = [completion(GOOD)]
    endpoint = server.url.replace("//", "//me:pw@") + "/chat/completions?api-version=1"
    draft(server, tmp_path / "a.toml", endpoint=endpoint)
    assert server.asked[0][:2] == ("/v1/chat/completions?api-version=1", "Basic bWU6cHc=")


def test_the_text_chunks_of_a_reply_are_joined(server, tmp_path):
    text = json.dumps(GOOD)
    chunks = [{"type": "text", "text": piece} for piece in (text[:20], text[20:])]
    server.replies = [choice([{"type": "thinking", "text": '{"a": 1}'}, *chunks], "stop")]
    codebook = read_codebook(draft(server, tmp_path / "a.toml", retries=0), None)
    assert codebook.descriptions == {name: tuple(texts) for name, texts in GOOD.items()}


def test_fewer_classes_are_asked_for_until_one_alone_is_cut_off(server, tmp_path):
    classes = [f"kind {number}" for number in range(5)]
    good, cut = completion({name: [name] for name in classes}), choice('{"kind', "length")
    server.replies = [cut, good, choice(None, "length"), good, cut]
    with pytest.raises(RunError, match=r"cut off.*'kind 3' alone. Lower --count.*first 3 of 5"):
        draft(server, tmp_path / "a.toml", classes)
    questions = [body["messages"][0]["content"] for *_, body in server.asked]
    asked = [[name[-1] for name in classes if name in question] for question in questions]
    assert list(map("".join, asked)) == ["01234", "01", "23", "2", "3"]


@pytest.mark.parametrize("key", ["code", "type"])
def test_a_spent_quota_is_not_retried(server, tmp_path, key):
    server.replies = [(429, json.dumps({"error": {key: "insufficient_quota"}})), completion(GOOD)]
    with pytest.raises(RunError, match="quota is used up"):
        draft(server, tmp_path / "a.toml")
    assert len(server.asked) == 1


def test_what_was_drafted_before_a_failure_is_kept(server, tmp_path):
    classes = [f"kind {number}" for number in range(12)]
    server.replies = [completion({name: [name] for name in classes}), (500, "")]
    with pytest.raises(RunError, match="has the first 10 of 12 classes"):
        draft(server, tmp_path / "a.toml", classes, retries=0)
    assert list(read_codebook(tmp_path / "a.toml", None).descriptions) == classes[:10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "no address"}, "--endpoint takes"),
        ({"modality": " "}, "--modality"),
        ({"count": 0}, "--count"),
        ({"timeout": float("nan")}, "--timeout"),
        ({"classes": ["a", "A"]}, "given twice"),
        ({"classes": []}, "No classes"),
    ],
)
def test_a_mistake_sends_nothing(server, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        draft(server, tmp_path / "a.toml", **options)
    assert server.asked == []


_JSON = st.recursive(st.none() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=4)


@given(st.text() | st.dictionaries(st.sampled_from(["a", "A", "b"]), _JSON).map(json.dumps))
def test_any_reply_gives_printable_descriptions_or_a_reason(text):
    with suppress(chat.BadReplyError):
        texts = read_reply(["a"], 2, text)["a"]
        assert 1 <= len(texts) <= 2 and all(each.isprintable() and each for each in texts)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("skin-lesions", ["akiec", "bcc", "bkl", "df", "mel", "nv", "vasc", "SCC"]),
        ("blood-cells", ["immature_granulocyte", "Platelet"]),
        ("lymph-node", ["normal", "tumor"]),
        ("breast-ultrasound", ["malignant", "normal or benign"]),
    ],
)
def test_the_built_in_codebooks_fit_the_public_sets(tiny, name, classes):
    codebook = open_codebook(name, classes)
    assert list(codebook.descriptions) == classes
    assert "language model" in codebook.source and "Not clinically reviewed" in codebook.source
    assert api.check_codebook(name, backbone="tiny", classes=classes[:1]) == []
