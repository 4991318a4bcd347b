"""From SYCL source to a kernel running on a tensor's own queue."""
