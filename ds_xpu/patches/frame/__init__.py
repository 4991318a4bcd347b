"""What finds, checks and applies the patches."""
