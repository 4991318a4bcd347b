"""DeepSpeed's accelerator interface, for XPUs and for host devices."""

# Importing DeepSpeed makes the hook import one of our modules, which must not be half loaded.
import deepspeed.accelerator  # noqa: F401
