"""How ZeRO-1 and ZeRO-2 bring each rank the averaged gradient of its partition."""
