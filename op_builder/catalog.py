"""A builder class for every name that DeepSpeed may ask for."""

from functools import cache

from ds_xpu.op_builder import builder
from ds_xpu.op_builder.support import OPS


@cache
def builder_class(class_name: str) -> type[builder.Builder]:
    if class_name == "NotImplementedBuilder":
        return builder.NotImplementedBuilder
    return builder.make_builder_class(class_name)


def __dir__() -> list[str]:
    """DeepSpeed takes ds_report's list of ops from the names in this package's modules."""
    return list(OPS)
