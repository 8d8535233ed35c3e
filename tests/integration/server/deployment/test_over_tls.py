"""A study between real processes, with a method that only some of them have installed."""

from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from fedprompt.server.monitoring.collector import RunsCollector
from packages import with_packages
from services import Services


def test_a_site_takes_part_if_it_has_the_method_and_declines_if_not(example_package, tmp_path):
    with Services(tmp_path, relayed=False) as services, with_packages(example_package):
        services.start("server")
        services.start("site-1")
        services.start("site-2", PYTHONPATH="")
        run = services.submit("theirs", wait=True, method="fedprox", rounds=2, min_sites=1)
        assert [list(record["sites"]) for record in run.rounds] == [["site-1"]] * 2
        assert run.summary["declined"] == {"site-2": "not_installed"}
        assert "has the method fedprox" in " ".join(services.progress("theirs")["notes"])
        assert "What FedProx did" in (run.path / "report.html").read_text()
        gauges = {metric.name for metric in RunsCollector(services.runs, api.Observer()).collect()}
        assert {"fedprompt_fedprox_drift", "fedprompt_fedprox_site_drift"} <= gauges
        images = tmp_path / "data/site-1/test"
        at_site = api.load_site_models(services.state("site-1"))
        assert list(at_site.predict(images)) == list(run.predict(images))

        run = services.submit("ours", wait=True, rounds=2)
        assert [record["accepted"] for record in run.rounds] == [2, 2]
        assert ModelFile.read(run.path / "model.safetensors").round == 2
