"""The source has no import circle, not even inside a function, and `--help` imports little."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

FOLDERS = ("api", "cli", "client", "common", "console", "server", "simulation", "strategies")


def test_there_is_no_import_circle():
    graph = grimp.build_graph(*(f"fedprompt.{name}" for name in FOLDERS), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A circle raises `CycleError`, which lists its modules.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("fedprompt.common.settings.study") < order.index("fedprompt.api")


def test_the_help_imports_no_numerical_library():
    code = (
        "import sys; from fedprompt.cli.main import main; sys.argv[1:] = ['--help']\n"
        "try: main()\nfinally: print({'numpy', 'scipy'} & set(sys.modules))"
    )
    shown = subprocess.check_output([sys.executable, "-P", "-c", code], text=True, timeout=60)
    assert "simulate" in shown
    assert shown.endswith("set()\n")
