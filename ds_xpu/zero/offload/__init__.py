"""ZeRO with its state in the host's memory, which streams through the device."""
