// Registers the simulated device with torch. One translation unit, as torch's headers are slow.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "fallback.hpp"
#include "hooks.hpp"

namespace simulated {
namespace {

constexpr c10::DispatchKeySet kXpuKeys(c10::DispatchKey::XPU);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard on_device(device.value_or(kXpu));
  return at::detail::empty_generic(sizes, &DeviceAllocator::get(), kXpuKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  const c10::DeviceGuard on_device(device.value_or(kXpu));
  return at::detail::empty_strided_generic(sizes, strides, &DeviceAllocator::get(), kXpuKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor& copy_(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  // Only a conversion within the device needs a kernel; the host converts for transfers.
  if (to.is_xpu() && from.is_xpu() && to.dtype() != from.dtype()) {
    require_supported_dtype(to);
    require_supported_dtype(from);
  }
  drain_queue();
  std::vector<Range> ranges;
  add_range(ranges, to, true);
  // Memory that is not pinned is first copied to some that is, at once.
  const bool is_staged = from.is_cpu() && !PinnedAllocator::get().owns(from.storage().data());
  add_range(ranges, from, false);
  if (is_staged && ranges.size() == 2) {
    Order::get().on_host(ranges.back(), "aten::copy_");
    ranges.pop_back();
  }
  const auto stream = current_stream((to.is_xpu() ? to : from).device().index());
  const auto done = Order::get().enqueue(stream, ranges, "aten::copy_");
  if (!non_blocking && to.is_xpu() != from.is_xpu()) Order::get().host_waits(done);
  const StandingIn standing_in;
  Aliases aliases;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  aliases.to_host(to).copy_(aliases.to_host(from));
  return to;
}

C10_REGISTER_GUARD_IMPL(XPU, DeviceGuard);

TORCH_LIBRARY_IMPL(_, XPU, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, XPU, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    Order::get().record_stream(tensor.storage().data(), stream);
  });
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  // It takes no generator argument, so on aliases it would draw from the CPU's generator.
  library.impl("native_dropout", at::native::native_dropout_cpu);
  // These have generic kernels, which outrank a fallback and do not work on an unknown device.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace

extern "C" {

void simulated_install(int64_t memory) {
  device_memory = memory;
  c10::SetAllocator(kXpu, &DeviceAllocator::get());
  at::setHostAllocator(kXpu, &PinnedAllocator::get());
  replace_hooks();
}

void simulated_set_device_count(int count) { device_count = count; }

void simulated_set_fp64(bool supported) { has_fp64 = supported; }

void simulated_set_queue(void* address, QueueWait wait) {
  drain_queue();
  queue_wait = wait;
  queue = address;
}

void simulated_drain_queue() { drain_queue(); }

void simulated_report_races(Order::Report report) {
  static const auto handle = at::addGlobalCallback(at::RecordFunctionCallback(note_host_accesses)
                                                       .needsInputs(true)
                                                       .scopes({at::RecordScope::FUNCTION}));
  report ? at::reenableCallback(handle) : at::disableCallback(handle);
  Order::get().report_to(report);
}

// Each access is three words: its start, its end and whether it writes.
void simulated_enqueue(const char* name, const uint64_t* words, int count) {
  std::vector<Range> ranges;
  for (int i = 0; i < 3 * count; i += 3) ranges.push_back({words[i], words[i + 1], !!words[i + 2]});
  Order::get().enqueue(current_stream(), ranges, name);
}

void simulated_save_reads(uintptr_t start, size_t bytes) {
  Order::get().on_host({start, start + bytes, false}, "torch.save");
}

void simulated_forget_queue() { queue = nullptr; }

// Python cannot wrap an existing generator, so it makes one that then shares the default's state.
void simulated_share_default_generator(Generator* generator) {
  generator->host = default_generator(generator->device().index()).get<Generator>()->host;
}
}

}  // namespace simulated
