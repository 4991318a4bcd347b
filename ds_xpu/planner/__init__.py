"""What a training job would need: `ds_xpu_report config` and `ds_xpu_report plan`."""
