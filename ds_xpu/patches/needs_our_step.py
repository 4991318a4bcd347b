"""Refuses a config that the stock step would train wrongly, when ours is not there."""

from functools import wraps
from typing import Any

from ds_xpu import settings, versions
from ds_xpu.patches import TESTED_DEEPSPEED, Patch


def _install() -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    from ds_xpu.patches.frame.registry import is_applied

    stock = DeepSpeedEngine._do_sanity_check

    @wraps(stock)
    def check(engine: Any) -> None:
        cure = f"which this DeepSpeed does not allow. Run: {versions.install_command()}"
        if str(engine.optimizer_name()).lower() == "adamw8bit" and not is_applied("adamw8bit"):
            raise RuntimeError(f"AdamW8bit needs ds_xpu's optimizer step, {cure}")
        wanted = settings.flag("DS_XPU_FUSED_STEP", default=True)
        if engine.bf16_master_weights_and_gradients() and wanted and not is_applied("fused_step"):
            raise RuntimeError(f"bf16 masters need ds_xpu's optimizer step, {cure}")
        stock(engine)

    DeepSpeedEngine._do_sanity_check = check


PATCH = Patch(
    name="needs_our_step",
    reason="The stock step hardly trains bf16 masters, and has no AdamW8bit.",
    tested=TESTED_DEEPSPEED,
    replaces={},
    apply=_install,
)
