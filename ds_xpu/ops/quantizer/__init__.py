"""The integer quantizer of ZeRO++."""
