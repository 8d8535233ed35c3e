"""No module of the source imports itself through others, not even inside a function."""

from graphlib import TopologicalSorter

import grimp

FOLDERS = ("api", "cli", "client", "common", "server", "simulation", "strategies")


def test_there_is_no_import_circle():
    graph = grimp.build_graph(*(f"fedprompt.{name}" for name in FOLDERS), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A circle raises `CycleError`, which lists its modules.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("fedprompt.common.settings.study") < order.index("fedprompt.api")
