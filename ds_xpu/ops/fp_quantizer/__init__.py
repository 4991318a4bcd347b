"""The quantizer to floats of 4 to 12 bits."""
