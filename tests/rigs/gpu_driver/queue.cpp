// A SYCL queue on Intel's GPU driver, as torch would make it, and what the driver says of kernels.
#include <level_zero/ze_ddi.h>
#include <level_zero/ze_ddi_common.h>

#include <sycl/ext/oneapi/backend/level_zero.hpp>
#include <sycl/sycl.hpp>

constexpr auto kLevelZero = sycl::backend::ext_oneapi_level_zero;

struct KernelFacts {
  uint32_t arguments, sub_group_size, spilled_bytes, private_bytes, indirect_access;
};

extern "C" {

sycl::queue* open_queue() {
  // With no hardware the driver cannot make memory resident, which the V2 adapter asks for at once.
  uint32_t one = 1;
  ze_driver_handle_t driver;
  zeInit(0);
  zeDriverGet(&one, &driver);
  reinterpret_cast<ze_handle_t*>(driver)->pCore->Context->pfnMakeMemoryResident =
      [](auto, auto, void*, size_t) { return ZE_RESULT_SUCCESS; };

  const sycl::device gpu(sycl::gpu_selector_v);
  const auto context = gpu.get_platform().khr_get_default_context();
  return new sycl::queue(context, gpu, sycl::property::queue::in_order());
}

bool uses_v2_adapter(sycl::queue* queue) {
  const auto platform = queue->get_device().get_platform();
  return platform.get_info<sycl::info::platform::name>().ends_with("V2");
}

void* allocate(sycl::queue* queue) { return sycl::malloc_device(1 << 20, *queue); }

void wait_for(sycl::queue* queue) { queue->wait_and_throw(); }

KernelFacts describe_kernel(sycl::kernel* kernel) {
  const auto handle = sycl::get_native<kLevelZero>(*kernel);
  ze_kernel_properties_t properties{ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES};
  zeKernelGetProperties(handle, &properties);
  ze_kernel_indirect_access_flags_t indirect_access = 0;
  zeKernelGetIndirectAccess(handle, &indirect_access);
  return {properties.numKernelArgs, properties.maxSubgroupSize, properties.spillMemSize,
          properties.privateMemSize, indirect_access};
}

// With null for `binary`, gives only its size.
size_t copy_binary(sycl::kernel* kernel, uint8_t* binary, size_t size) {
  const auto module = sycl::get_native<kLevelZero>(kernel->get_kernel_bundle()).at(0);
  zeModuleGetNativeBinary(module, &size, binary);
  return size;
}

// The UUIDs of the GPUs that torch would find, 16 bytes each.
size_t list_gpus(uint8_t* uuids) {
  size_t count = 0;
  for (const auto& gpu : sycl::device::get_devices(sycl::info::device_type::gpu))
    if (gpu.get_backend() == kLevelZero)
      std::ranges::copy(gpu.get_info<sycl::ext::intel::info::device::uuid>(), uuids + 16 * count++);
  return count;
}
}
