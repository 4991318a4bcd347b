"""What lies between the matrix products of attention."""
