"""Python imports this at start. It adds the simulated devices as soon as torch is imported."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from tests.rigs.simulated_xpu.bindings import install

        install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


if "SIMULATED_XPU" in os.environ:
    # Behind ds_xpu's own hook, which must find the devices in place when it runs.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), TorchFinder)
