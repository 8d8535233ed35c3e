"""A method in a package of its own, with `examples/fedprox` as that package."""

import ast
import json
import subprocess
import sys

import pytest

from fedprompt import api
from fedprompt.api import contract
from fedprompt.client.gate.policy import read_policy
from fedprompt.common.methods import registry
from fedprompt.common.queries.greeting import Hello, HelloQuery
from fedprompt.common.settings.loading import resolve
from fedprompt.common.wire.messages import pack
from fedprompt.server.monitoring.collector import RunsCollector
from learning import samples_of
from packages import with_packages
from sites import Visit, seed_the_noise
from studies import EXAMPLES, Federation, assert_same_prompts, study

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


@pytest.fixture
def installed(example_package):
    with with_packages(example_package):
        yield


def test_the_example_keeps_the_contract(installed, tmp_path, monkeypatch):
    contract.test_method_keeps_the_contract("fedprox", tmp_path, monkeypatch)


@pytest.mark.parametrize("privacy", [{}, {"privacy.epsilon": 8}])
def test_at_weight_0_it_is_vpt_and_a_weight_holds_the_prompts_back(
    installed, tmp_path, pictures, monkeypatch, privacy
):
    def run(method, **own):
        seed_the_noise(monkeypatch)
        settings = {"rounds": 2, "partition.clients": 2, "training.epochs": 3, method: own}
        out = tmp_path / f"{method}{own.get('weight')}"
        return Federation(out, pictures, method, settings | privacy).run()

    plain, loose, tight = run("vpt"), run("fedprox", weight=0), run("fedprox", weight=1000)
    assert_same_prompts(loose.prompts, plain.prompts)
    sent = [request.content["arrays"] for _, request, _ in plain.grid.traffic]
    first = [arrays for arrays in sent if "visual" in arrays][-1]["visual"].numpy()
    assert (first == plain.prompts["visual"]).all()
    assert (tight.prompts["visual"] != first).any()
    drifts = [each.folder.rounds()[0]["method"]["drift"] for each in (tight, loose)]
    assert drifts == [None, None] if privacy else drifts[0] < drifts[1] / 2


@pytest.mark.parametrize("backbone", ["tiny", "ViT-B-32:openai"])
def test_it_inherits_the_defaults_under_its_own_keys(installed, backbone):
    ours, theirs = (resolve({"method": m, "backbone.model": backbone}) for m in ("fedprox", "vpt"))
    assert (ours.training, ours.rounds) == (theirs.training, theirs.rounds)
    assert ours.fedprox.visual_tokens == theirs.vpt.visual_tokens


def test_only_its_own_studies_store_or_send_its_section(example_package):
    def stored_and_sent(method, settings):
        chosen = study(method, settings)
        request = HelloQuery(study_id="a" * 32, study=chosen)
        return chosen.model_dump_json(), request.model_dump_json()

    without = stored_and_sent("vpt", {})
    with with_packages(example_package):
        assert stored_and_sent("vpt", {"fedprox.weight": 2}) == without
        stored, sent = map(json.loads, stored_and_sent("fedprox", {"fedprox.weight": 2}))
        assert stored["fedprox"]["weight"] == sent["study"]["fedprox"]["weight"] == 2
        with pytest.raises(api.InputError, match=r"Bad setting fedprox\.weight = -1"):
            study("fedprox", {"fedprox.weight": -1})


def test_without_the_package_a_site_declines_and_a_run_says_what_it_needs(
    example_package, tiny, pictures, tmp_path
):
    with with_packages(example_package):
        run = Federation(tmp_path / "run", pictures, "fedprox", {"rounds": 1}).run().folder.path
        request = pack(HelloQuery(study_id="a" * 32, study=study("fedprox")))
    site = Visit(tiny, tmp_path / "site", samples_of(pictures), study("vpt"))
    assert site.send(request, "query", Hello) == "declined:not_installed"
    assert "the study uses fedprox" in (site.folder / "site.log").read_text()
    assert api.audit(site.folder).studies[0].declined == {"not_installed": 1}

    assert api.load_run(run).summary["method"] == "fedprox"
    gauges = {metric.name for metric in RunsCollector(run, api.Observer()).collect()}
    assert "fedprompt_test_score_ratio" in gauges
    for use in (lambda: api.load_run(run).predict(pictures), api.load_run(run).report):
        with pytest.raises(api.InputError, match=r"'fedprox'.* install the package"):
            use()


def test_a_policy_may_name_a_method_that_is_not_installed(tmp_path):
    (path := tmp_path / "policy.toml").write_text('methods = ["FedProx", "fedmapp", "capt"]')
    policy = read_policy(path)
    assert policy.methods == ("fedprox", "fedmapp", "capt")
    assert ["Did you mean 'fedmap'?" in note for note in policy.notes()] == [False, True]


def write_package(folder, name, code):
    """Its code may call `method`, to get `vpt` under this name with some changes."""
    module = f"theirs_{name.replace('-', '_')}"
    (folder / f"{module}.py").write_text(
        "from dataclasses import replace\nfrom typing import Literal\n"
        "from fedprompt.api.extend import VPT, VPTSettings\n"
        f"def method(**changes): return replace(VPT, name={name!r}, title='Theirs', **changes)\n"
        + code
    )
    (info := folder / f"{module}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{registry.GROUP}]\n{name} = {module}:METHOD\n")
    return folder


def with_settings(fields):
    return f"class Own(VPTSettings): {fields}\nMETHOD = method(settings=Own)"


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("broken", "1 / 0", "division by zero"),
        ("other", "METHOD = VPT", "not a Method of that name"),
        ("rounds", "METHOD = method()", "not that of a study's setting"),
        ("two-words", "METHOD = method()", "small letters and digits"),
        ("needy", with_settings("weight: float"), "a default for each"),
        ("plain", "METHOD = method(settings=dict)", "must be a Section"),
        ("capital", with_settings("T: float = 1"), "named in small letters"),
        ("vpt", "METHOD = method()", None),
    ],
)
def test_a_bad_package_spoils_only_its_own_method(tmp_path, name, code, words):
    usual = registry.installed()
    with with_packages(write_package(tmp_path, name, code)):
        assert registry.installed() == usual
        assert study("vpt").spec is usual["vpt"]
        if words:
            with pytest.raises(api.InputError, match=words):
                study(name)
        if words and "-" not in name:
            with pytest.raises(api.InputError, match=words):
                api.compare(out=tmp_path / "out", methods=["vpt", name])


def test_a_package_may_spell_its_choices_as_it_likes(tmp_path):
    code = with_settings("pick: Literal['top_k', 'SVD'] = 'top_k'; warm: bool | None = None")
    with with_packages(write_package(tmp_path, "choosy", code)):
        assert study("choosy").choosy.pick == "top_k"
        own = study("choosy", {"choosy.pick": " svd", "choosy.warm": True}).choosy
        assert (own.pick, own.warm) == ("SVD", True)


def test_broken_diagnostics_leave_the_other_methods_their_gauges(runs, tmp_path):
    def gauges():
        return [metric.name for metric in RunsCollector(runs / "capt", api.Observer()).collect()]

    usual, code = gauges(), "METHOD = method(diagnostics='nowhere:Gauges')"
    with with_packages(write_package(tmp_path, "blind", code)):
        assert "blind" in registry.installed()
        assert gauges() == usual != []


def test_a_coordinator_loads_it_without_torch_and_help_names_it(installed):
    code = (
        "import sys, fedprox; from fedprompt.cli.main import main\n"
        "try: main()\nfinally: print('torch' in sys.modules)"
    )
    command = [sys.executable, "-P", "-c", code, "simulate", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "fedprox" in shown
    assert shown.split()[-1] == "False"


def test_the_example_imports_only_the_public_module():
    nodes = (
        n for path in EXAMPLES.glob("fedprox/*/*.py") for n in ast.walk(ast.parse(path.read_text()))
    )
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules == {"torch", "fedprompt.api.extend"}
