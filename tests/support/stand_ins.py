"""Stand-ins for the compiled packages that an engine imports, so that its Python code runs on a CPU."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock


class _StandIns(MetaPathFinder, Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __version__="0")

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    """Any module of these packages that is not installed can be imported, and has every attribute."""
    sys.meta_path.append(_StandIns(packages))
