// An OpenCL driver that admits to a GPU for each card and does nothing else, for a real ICD loader.
#include <stdint.h>
#include <string.h>

#include "gpus.h"

// From CL/cl.h and CL/cl_ext.h.
enum { SUCCESS = 0, DEVICE_NOT_FOUND = -1, TYPE_GPU = 4, EXTENSIONS = 0x0904 };

static int get_platform_info(void* platform, unsigned name, size_t size, char* text,
                             size_t* needed) {
  const char* answer = name == EXTENSIONS ? "cl_khr_icd" : "TEST";
  if (text) snprintf(text, size, "%s", answer);
  if (needed) *needed = strlen(answer) + 1;
  return SUCCESS;
}

static int count_devices(void* platform, uint64_t type, unsigned size, void** devices,
                         unsigned* count) {
  Card cards[MAX_CARDS];
  *count = type & TYPE_GPU ? read_cards(cards) : 0;
  return *count ? SUCCESS : DEVICE_NOT_FOUND;
}

// A platform starts with its table of entry points, in the order of CL/cl_icd.h.
static void* entry_points[256] = {NULL, get_platform_info, count_devices};
static void* platform = entry_points;

static int get_platforms(unsigned size, void** platforms, unsigned* count) {
  if (platforms) platforms[0] = &platform;
  if (count) *count = 1;
  return SUCCESS;
}

void* clGetExtensionFunctionAddress(const char* name) {
  if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return get_platforms;
  return strcmp(name, "clGetPlatformInfo") ? NULL : get_platform_info;
}
