"""`ds_xpu_report`: probes gather facts, checks judge them, rendering prints them.

Nothing here imports torch, DeepSpeed or a driver outside a probe's child process.
"""
