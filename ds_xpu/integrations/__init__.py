"""Trainer, Accelerate and Lightning, through their own extension points."""
