"""AdamW8bit under DeepSpeed: by name in a config, in checkpoints, and to the debugging API."""

from ds_xpu.patches import TESTED_DEEPSPEED, Patch
from ds_xpu.patches.adamw8bit.fingerprints import RELIES_ON, REPLACES


def _install() -> None:
    from ds_xpu.patches.adamw8bit.install import install

    install()


PATCH = Patch(
    name="adamw8bit",
    reason="DeepSpeed has no AdamW8bit for a config to name, and expects moments to be values.",
    tested=TESTED_DEEPSPEED,
    replaces=REPLACES,
    relies_on=RELIES_ON,
    apply=_install,
)
