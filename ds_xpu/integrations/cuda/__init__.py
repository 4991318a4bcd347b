"""Runs a script that names CUDA on XPUs.

Every device really is an XPU, whoever asked for "cuda". Only the answers differ: the user's code is
told that it has CUDA, and libraries that know XPUs are told the truth.
"""

SWITCH = "DS_XPU_MAP_CUDA"
