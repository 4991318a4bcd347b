"""The variables that DeepSpeed's runner copies from the head node to the others."""

import argparse
import re
from collections.abc import Mapping, Sequence

from ds_xpu.hardware.masks import HIERARCHY, PCI_ORDER
from ds_xpu.hardware.selector import SELECTOR, without_numbers

_SHARED = ("CCL_", "FI_", "I_MPI_", "DS_XPU_", "DS_ACCELERATOR", HIERARCHY, PCI_ORDER)
_ONE_RANKS_OWN = ("CCL_LOCAL_", "I_MPI_INFO_", "I_MPI_PIN_INFO", "I_MPI_PIN_MAPPING")
# These hand on the whole environment intact, whereas DeepSpeed's copy splits values at commas or
# leaves quotes in them.
_SELF_FORWARDING = ("slurm", "mpich", "impi")
_SHELL_SYNTAX = re.compile(r'["$`\\]')


def forwarded(environ: Mapping[str, str], runner_arguments: Sequence[str]) -> list[str]:
    """Whole names rather than prefixes, since DeepSpeed has no way to leave one variable out."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--launcher", nargs="?", const="", default="pdsh", type=str.lower)
    if parser.parse_known_args(runner_arguments)[0].launcher in _SELF_FORWARDING:
        return []

    names = [
        name for name in environ if name.startswith(_SHARED) and not name.startswith(_ONE_RANKS_OWN)
    ]
    # A selector with device numbers describes the head node, as its mask does.
    if (selector := environ.get(SELECTOR)) and without_numbers(selector) == selector:
        names.append(SELECTOR)

    for name in names:
        if syntax := _SHELL_SYNTAX.search(environ[name]):
            raise ValueError(
                f"{name}={environ[name]!r} cannot be sent to other nodes, whose shell would act on "
                f"the {syntax[0]} in it. Change the value, or set it on each node instead."
            )
    return names
