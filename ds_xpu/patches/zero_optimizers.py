"""ds_xpu's optimizers as ZeRO's client optimizer."""

from ds_xpu.patches import TESTED_DEEPSPEED, Patch


def _accept_ours() -> None:
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    from ds_xpu import optim

    ZERO_SUPPORTED_OPTIMIZERS.extend(getattr(optim, name) for name in optim.__all__)


PATCH = Patch(
    name="zero_optimizers",
    reason="ZeRO refuses ds_xpu's optimizers unless its config allows untested ones.",
    tested=TESTED_DEEPSPEED,
    replaces={"deepspeed.runtime.zero.utils:ZERO_SUPPORTED_OPTIMIZERS": "6284c2608e35"},
    relies_on={"deepspeed.runtime.zero.utils:is_zero_supported_optimizer": "961b1b454736"},
    apply=_accept_ours,
)
