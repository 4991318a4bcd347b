// Stands in for OpenCL's headers, which intel-sycl-rt 2026.1 includes but does not ship.
// SYCL's headers name this one type, and the launcher never uses it.
#pragma once

typedef struct _cl_mem* cl_mem;
