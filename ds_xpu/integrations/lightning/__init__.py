"""The parts of `ds_xpu.lightning`.

Lightning is four packages with the same classes and separate registries, so the behaviour is in
mixins, and `ds_xpu.lightning` joins them to each package's classes.
"""
