"""The size of a work-group, which team.hpp reduces over."""

from ds_xpu.csrc.fields import Int32

MAX_ITEMS: Int32 = 256
