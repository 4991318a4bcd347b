"""Opens the way for `ds_xpu.zero.frozen`, since DeepSpeed has no hook for a partition's format."""

import sys

from ds_xpu.patches import Patch

_INIT = "deepspeed.runtime.zero.partition_parameters:Init"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


def _install() -> None:
    from ds_xpu.zero.frozen import partitioning

    partitioning.install()


def _on_another_release() -> str | None:
    """There the stock ZeRO runs, which knows only its own codes."""
    version = getattr(sys.modules.get("deepspeed"), "__version__", None)
    if not version:
        return None
    from ds_xpu.versions import supports_deepspeed

    return None if supports_deepspeed(version) else f"ds_xpu is not tested on DeepSpeed {version}"


PATCH = Patch(
    name="frozen_weights",
    reason="DeepSpeed quantizes no weight that is offloaded, or frozen after it has loaded.",
    replaces=(
        *(f"{_INIT}.{name}" for name in ("_post_init_method", "_partition_param", "_all_gather")),
        f"{_INIT}.__init__",
        f"{_ENGINE}._get_param_fragment_func",
        f"{_ENGINE}._restore_frozen_param_fragment",
    ),
    apply=_install,
    unneeded=_on_another_release,
)
