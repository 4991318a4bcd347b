"""DeepSpeed's optimizer step in two kernels: one reads the gradients, the other updates."""

from ds_xpu import settings
from ds_xpu.patches import TESTED_DEEPSPEED, Patch
from ds_xpu.patches.fused_step.fingerprints import RELIES_ON, REPLACES

SWITCH = "DS_XPU_FUSED_STEP"


def _install() -> None:
    from ds_xpu.patches.fused_step.install import install

    install()


PATCH = Patch(
    name="fused_step",
    reason="The stock optimizer step moves over twice the bytes, and needs more memory.",
    tested=TESTED_DEEPSPEED,
    replaces=REPLACES,
    relies_on=RELIES_ON,
    apply=_install,
    switch=SWITCH,
)

# With the switch off, the same code only speaks.
NOTICE = Patch(
    name="stock_step_notice",
    reason="DeepSpeed does not warn that its own step hardly trains bf16 masters.",
    tested=TESTED_DEEPSPEED,
    replaces={name: code for name, code in REPLACES.items() if "_configure_optimizer" in name},
    apply=_install,
    unneeded=lambda: f"{SWITCH} is on" if settings.flag(SWITCH, default=True) else None,
)
