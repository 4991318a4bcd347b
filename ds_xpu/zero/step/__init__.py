"""The fused step: one kernel reads the gradients for their norm, and another updates."""
