"""AdamW8bit under DeepSpeed, which expects a moment to hold values and not codes."""
