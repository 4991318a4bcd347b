"""Variables that ds_xpu fills in, kept apart from those that the user or the site set.

Children inherit both kinds. Without a record of which is which, the workers of `srun torchrun`
would take what was derived for their parent as the user's wish.
"""

import json
import os
from collections.abc import Mapping

_RECORD = "_DS_XPU_DEFAULTS"


def given() -> dict[str, str]:
    """The environment without what ds_xpu put there."""
    ours = json.loads(os.environ.get(_RECORD, "{}"))
    return {name: value for name, value in os.environ.items() if ours.get(name) != value}


def provide(defaults: Mapping[str, str]) -> None:
    """Replace all earlier defaults with these. A variable that someone else set stays as it is."""
    theirs = given()
    ours = {name: value for name, value in defaults.items() if name not in theirs}
    for stale in os.environ.keys() - theirs.keys() - ours.keys():
        del os.environ[stale]
    os.environ.update(ours)
    os.environ[_RECORD] = json.dumps(ours)


def add(defaults: Mapping[str, str]) -> None:
    """As `provide`, but the earlier defaults stay too."""
    theirs = given()
    provide(
        {name: value for name, value in os.environ.items() if name not in theirs} | {**defaults}
    )
