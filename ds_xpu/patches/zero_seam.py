"""Opens the way for `ds_xpu.zero`, since DeepSpeed has no hook for an optimizer wrapper."""

from functools import partial

from ds_xpu.patches import Patch
from ds_xpu.zero import seam

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_SEAM = (
    f"{_ENGINE}._configure_optimizer",
    f"{_ENGINE}._configure_zero_optimizer",
    "deepspeed.runtime.pipe.engine:PipelineEngine",  # its `using_bf16_optimizer`
    "torch.nn.functional:linear",  # `zero.Init` leaves a slow one there, which blocks do not need
)

EVERY_JOB = Patch(
    name="zero",
    reason="DeepSpeed's own optimizer step moves over twice the bytes, and needs more memory.",
    replaces=_SEAM,
    apply=partial(seam.install, every_job=True),
)
OUR_OPTIMIZERS = Patch(
    name="zero_optimizers",
    reason="On another accelerator, ZeRO would refuse ds_xpu's optimizers.",
    replaces=_SEAM,
    apply=partial(seam.install, every_job=False),
    unneeded=lambda: "only a program that imports ds_xpu.optim needs it",
)
