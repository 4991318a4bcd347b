"""`ds_to_universal` reads and writes with torch, and so builds no op."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ds_xpu.patches import Patch

_MODULE = "deepspeed.checkpoint.aio_io"


def _leave_deepnvme_out() -> None:
    module: Any = sys.modules[_MODULE]
    module._unusable_reason = lambda *_paths: "ds_xpu spares the minutes that its op takes to build"


def _unneeded() -> str | None:
    package: Any = find_spec("deepspeed")
    if not Path(package.origin).with_name("checkpoint").joinpath("aio_io.py").exists():
        return "this release of DeepSpeed converts with torch anyway"
    is_cuda = "torch" in sys.modules and sys.modules["torch"].version.cuda
    return "torch is a CUDA build" if is_cuda else None


PATCH = Patch(
    name="conversion",
    reason="ds_to_universal builds an op for minutes in silence, and hangs after a killed build.",
    replaces=(f"{_MODULE}:_unusable_reason",),
    apply=_leave_deepnvme_out,
    after=_MODULE,
    unneeded=_unneeded,
    needs_devices=False,
)
