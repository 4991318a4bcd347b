"""Trainer, Accelerate and Lightning. The import hook reads this file at start: keep it light."""

# Module to watch -> "module:function" to call with it, once it has been imported.
AFTER_IMPORT: dict[str, str] = {}
