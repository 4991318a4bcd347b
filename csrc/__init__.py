"""C++ and SYCL sources, compiled on first use."""
