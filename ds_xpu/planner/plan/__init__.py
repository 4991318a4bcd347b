"""`ds_xpu_report plan`. `search` and `choices` import DeepSpeed, and so run in a probe."""
