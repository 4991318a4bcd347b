"""Each STEM.cpp is one op's kernels, and STEM.py declares their `Arguments`. The rest is shared."""
