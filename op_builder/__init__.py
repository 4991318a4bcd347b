"""The op builders that DeepSpeed asks the accelerator for."""
