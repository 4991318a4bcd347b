// An OpenCL layer. SPIR-V that the CPU driver has built before is loaded as a binary.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

namespace {
const cl_icd_dispatch* below;
// A program is created and built in one thread.
thread_local cl_program unbuilt;
thread_local std::string its_entry;
thread_local int its_lock = -1;

// Empty where nothing is to be cached.
std::string entry_for(cl_device_id device, std::string spirv) {
  const char* folder = std::getenv("TEST_CPU_BUILDS");
  cl_device_type type = 0;
  char driver[256] = "";
  below->clGetDeviceInfo(device, CL_DEVICE_TYPE, sizeof type, &type, nullptr);
  below->clGetDeviceInfo(device, CL_DRIVER_VERSION, sizeof driver, driver, nullptr);
  if (type != CL_DEVICE_TYPE_CPU) return "";
  return folder + ("/" + std::to_string(std::hash<std::string>{}(spirv + driver)));
}

void store(cl_program program, const std::string& entry) {
  size_t size = 0;
  below->clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr);
  std::vector<char> binary(size);
  char* start = binary.data();
  if (below->clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof start, &start, nullptr)) return;
  const std::string unfinished = entry + "." + std::to_string(gettid());
  if (std::ofstream(unfinished, std::ios::binary).write(start, size).flush())
    std::filesystem::rename(unfinished, entry);
}

cl_program create(cl_context context, const void* spirv, size_t size, cl_int* status) {
  cl_device_id device = nullptr;
  below->clGetContextInfo(context, CL_CONTEXT_DEVICES, sizeof device, &device, nullptr);
  its_entry = entry_for(device, {static_cast<const char*>(spirv), size});
  if (!its_entry.empty()) {  // one rank builds, and the others wait for its result
    its_lock = open((its_entry + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644);
    flock(its_lock, LOCK_EX);
  }
  std::ifstream file(its_entry, std::ios::binary);
  if (!file) return unbuilt = below->clCreateProgramWithIL(context, spirv, size, status);

  const std::vector<unsigned char> binary(std::istreambuf_iterator<char>(file), {});
  const unsigned char* start = binary.data();
  size = binary.size();
  unbuilt = nullptr;
  return below->clCreateProgramWithBinary(context, 1, &device, &size, &start, nullptr, status);
}

cl_int build(cl_program program, cl_uint count, const cl_device_id* devices, const char* options,
             void (*notify)(cl_program, void*), void* data) {
  const cl_int status = below->clBuildProgram(program, count, devices, options, notify, data);
  if (status == CL_SUCCESS && program == unbuilt && !its_entry.empty()) store(program, its_entry);
  unbuilt = nullptr;
  close(std::exchange(its_lock, -1));
  return status;
}
}  // namespace

cl_int clGetLayerInfo(cl_layer_info name, size_t, void* value, size_t*) {
  if (name != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
  *static_cast<cl_layer_api_version*>(value) = CL_LAYER_API_VERSION_100;
  return CL_SUCCESS;
}

extern "C" cl_int clDeinitLayer() { return CL_SUCCESS; }

extern "C" cl_int clInitLayerWithProperties(cl_uint, const cl_icd_dispatch* target,
                                            cl_uint* entries, const cl_icd_dispatch** layer,
                                            const cl_properties*) {
  static cl_icd_dispatch ours;  // the loader passes on what is left empty
  below = target;
  ours.clCreateProgramWithIL = create;
  ours.clBuildProgram = build;
  *entries = sizeof ours / sizeof(void*);
  *layer = &ours;
  return CL_SUCCESS;
}
