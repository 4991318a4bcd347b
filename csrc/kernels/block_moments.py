"""The constants of the 8-bit moments' stored form, which block_moments.hpp describes.

Checkpoints hold this form: a change needs a new format version and a migration.
"""

from ds_xpu.csrc.fields import Float, Int32, UInt32

BLOCK_SIZE: Int32 = 128
# A second moment's finest grid has 2^(23 - 15) steps in each power of two, and its coarsest one.
LEAST_SHIFT: UInt32 = 15
# The bits of 2^-126 and of 2^127, between which a second moment in use is kept.
LEAST_LIVE_BITS: UInt32 = 1 << 23
MOST_BITS: UInt32 = 254 << 23
# A first moment's codes run to this either way, and so does its ratio to its unit.
LARGEST_CODE: Float = 127.0
# The exponent field of the smallest step between first moments' codes, 2^-30 of their unit.
LEAST_EXPONENT: UInt32 = 127 - 30
