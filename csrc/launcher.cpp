// Puts SPIR-V kernels on a sycl::queue. Host code only, so g++ builds it against the runtime wheel.
//
// Every entry returns null or an error message: an exception that escaped would abort Python.
// Queues and kernels are never freed, since the runtime may be gone before Python's finalizers run.
#include <cstdint>
#include <fstream>
#include <mutex>
#include <sstream>
#include <sycl/kernel_bundle.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <sycl/queue.hpp>
#include <sycl/usm.hpp>
// Earlier releases declare these in the headers above.
#if __has_include(<sycl/ext/intel/info/device.hpp>)
#include <sycl/ext/intel/info/device.hpp>
#endif

namespace syclx = sycl::ext::oneapi::experimental;

namespace {

template <class Action>
const char* guarded(Action action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "the SYCL runtime threw an unknown exception";
  }
  return message.c_str();
}

}  // namespace

extern "C" {

const char* open_host_queue(sycl::queue** queue) {
  return guarded([&] {
    // A context of its own: the platform's default one would start every OpenCL device.
    const sycl::device cpu(sycl::cpu_selector_v);
    *queue = new sycl::queue(sycl::context(cpu), cpu, sycl::property::queue::in_order());
  });
}

// `gpu` gets the model and its driver, and is left alone for any other device.
const char* describe_device(sycl::queue* queue, int64_t* compute_units, int64_t* max_items,
                            const char** gpu) {
  return guarded([&] {
    const auto device = queue->get_device();
    *compute_units = device.get_info<sycl::info::device::max_compute_units>();
    *max_items = device.get_info<sycl::info::device::max_work_group_size>();
    if (!device.is_gpu()) return;
    std::ostringstream text;
    text << device.get_info<sycl::info::device::name>();
    // Several models share a name.
    if (device.has(sycl::aspect::ext_intel_device_id))
      text << ", id " << std::hex << device.get_info<sycl::ext::intel::info::device::device_id>();
    text << ", driver " << device.get_info<sycl::info::device::driver_version>();
    thread_local std::string description;
    *gpu = (description = text.str()).c_str();
  });
}

const char* load_kernel(sycl::queue* queue, const std::byte* spirv, int64_t size, const char* flags,
                        const char* name, sycl::kernel** kernel) {
  return guarded([&] {
    const auto device = queue->get_device();
    std::vector<std::string> options;
    if (*flags) options.push_back(flags);
    auto source = syclx::create_kernel_bundle_from_source(
        queue->get_context(), syclx::source_language::spirv, std::vector(spirv, spirv + size));
    auto built = syclx::build(source, {device}, syclx::properties{syclx::build_options(options)});
    *kernel = new sycl::kernel(built.ext_oneapi_get_kernel(name));
  });
}

// Every kernel takes one struct by value, so the compiler cannot drop or shift an argument.
const char* launch_kernel(sycl::queue* queue, sycl::kernel* kernel, const void* arguments,
                          int64_t size, int64_t work_groups, int64_t items, bool wait) {
  return guarded([&] {
    static std::mutex setting_arguments;  // they are state of the kernel, which threads share
    std::unique_lock lock(setting_arguments);
    auto done = queue->submit([&](sycl::handler& handler) {
      handler.set_arg(0, syclx::raw_kernel_arg(arguments, size));
      handler.parallel_for(sycl::nd_range<1>(work_groups * items, items), *kernel);
    });
    lock.unlock();
    if (wait) done.wait_and_throw();
  });
}

// Pins host memory for the queue's context, or with a size of 0 releases it.
const char* pin_host_memory(sycl::queue* queue, const void* start, int64_t size) {
  return guarded([&] {
    if (!queue->get_device().is_gpu()) return;  // which alone has a link to cross
    if (size) return syclx::prepare_for_device_copy(start, size, *queue);
    syclx::release_from_device_copy(start, *queue);
  });
}

const char* copy_bytes(sycl::queue* queue, void* to, const void* from, int64_t size) {
  return guarded([&] { queue->memcpy(to, from, size); });
}

#ifdef DS_XPU_RUNTIME_COMPILER
const char* compile_source(const char* text, const char** options, int64_t option_count,
                           const char* output) {
  return guarded([&] {
    // SPIR-V is the same for every device, so leave the GPUs alone where there is a choice.
    const sycl::device device([](const sycl::device& any) { return any.is_cpu() ? 1 : 0; });
    auto source = syclx::create_kernel_bundle_from_source(
        sycl::context(device), syclx::source_language::sycl, std::string(text));
    const syclx::build_options flags(std::vector<std::string>(options, options + option_count));
    const auto compiled = syclx::compile(source, syclx::properties{flags});
    if (std::distance(compiled.begin(), compiled.end()) != 1)
      throw std::runtime_error("the compiler split the program into several images");
    // The image is SPIR-V already. Building it for this device first would only cost time.
    const auto spirv =
        compiled.begin()->ext_oneapi_get_backend_content<sycl::bundle_state::executable>();
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(output, std::ios::binary);
    file.write(reinterpret_cast<const char*>(spirv.data()), spirv.size());
    file.close();
  });
}
#endif
}
