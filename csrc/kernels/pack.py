"""The width of a GPU's accesses."""

from ds_xpu.csrc.fields import Int32

PACK_BYTES: Int32 = 16
