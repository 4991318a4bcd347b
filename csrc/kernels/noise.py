"""The constants of the hash in noise.hpp."""

from ds_xpu.csrc.fields import UInt32

# MurmurHash3's finalizer.
FIRST_MULTIPLIER: UInt32 = 0x85EBCA6B
SECOND_MULTIPLIER: UInt32 = 0xC2B2AE35
# Mixes both halves of a hash into a third draw.
GOLDEN_RATIO: UInt32 = 0x9E3779B1
# For 8-bit moments, where a hash for each element needs more registers than Arc A has left.
ELEMENTS_PER_HASH: UInt32 = 8
