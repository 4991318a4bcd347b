"""What each kernel would cost on Intel's GPUs, counted in their machine code. See docs/xe.md."""
