// Runs any operator on xpu tensors with its CPU kernel, after the checks that a GPU would make.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "accesses.hpp"
#include "aliases.hpp"
#include "generator.hpp"

namespace simulated {

inline void require_supported_dtype(const at::Tensor& tensor) {
  if (has_fp64 || !tensor.defined() || !tensor.is_xpu()) return;
  TORCH_CHECK(tensor.scalar_type() != at::kDouble && tensor.scalar_type() != at::kComplexDouble,
              "Required aspect fp64 is not supported on the device");
}

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const auto& element : value.toListRef()) mapped.push_back(map_tensors(element, function));
  return mapped;
}

// The group's xpu backend is gloo, which the CPU kernel looks for under "cpu".
inline c10::IValue host_group(const c10::IValue& value) {
  const auto group = value.toCustomClass<c10d::ProcessGroup>();
  auto host = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
  host->setBackend(at::kCPU, c10d::ProcessGroup::BackendType::GLOO, group->getBackend(kXpu));
  return host;
}

inline c10::IValue host_generator(const c10::IValue& value) {
  const auto generator = value.isNone() ? default_generator(current_device) : value.toGenerator();
  TORCH_CHECK(generator.device().is_xpu(), "Expected a 'xpu' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->host;
}

class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {
    // These only move bytes, which a device without fp64 can do for any type.
    computes_ = !name_.starts_with("c10d::") && name_ != "aten::resize_" && name_ != "aten::set_" &&
                name_ != "aten::_local_scalar_dense";
  }

  void run(torch::jit::Stack& stack) {
    const auto& arguments = op_.schema().arguments();
    const size_t first = stack.size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); ++i)
      stack[first + i] = to_host(arguments[i], stack[first + i]);

    const c10::DeviceGuard on_device(device_.value_or(c10::Device(kXpu, current_device)));
    TORCH_CHECK(!stray_, "Expected all tensors to be on the same device, but found at least two ",
                "devices, ", on_device.current_device(), " and ", *stray_, "! (", name_, ")");
    for (size_t i = 0; i < arguments.size(); ++i)
      if (arguments[i].name() == "generator") stack[first + i] = host_generator(stack[first + i]);

    // Its kernel multiplies by a double: see AmpKernels.cpp in torch-xpu-ops.
    TORCH_CHECK(has_fp64 || name_ != "aten::_amp_update_scale_",
                "Required aspect fp64 is not supported on the device");
    drain_queue();
    const StandingIn standing_in;
    {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
    aliases_.write_back();
    for (size_t i = first; i < stack.size(); ++i)
      stack[i] = map_tensors(stack[i], [&](const at::Tensor& host) {
        auto result = aliases_.to_device(host);
        if (computes_) require_supported_dtype(result);
        if (computes_ && op_.schema().returns()[i - first].alias_info() == nullptr)
          add_range(ranges_, result, true);
        return result;
      });
    if (Order::get().is_on()) enqueue(stack.size() > first ? &stack.back() : nullptr);
  }

 private:
  void enqueue(c10::IValue* result) {
    auto& order = Order::get();
    if (is_async_ && result && result->isCustomClass()) {
      // XCCL gives these a stream of its own, which first waits for the caller's.
      const auto own = DeviceGuard::stream(current_stream().device(), DeviceGuard::kPoolSize + 1);
      order.stream_waits(own, order.time(current_stream()));
      const auto done = order.enqueue(own, ranges_, name_, /*keeps_alive=*/true);
      *result = c10::intrusive_ptr<c10d::Work>(
          c10::make_intrusive<AsyncWork>(result->toCustomClass<c10d::Work>(), done));
      return;
    }
    const auto done = order.enqueue(current_stream(), ranges_, name_);
    for (const char* waits : {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero"})
      if (name_ == waits) order.host_waits(done);
  }

  c10::IValue to_host(const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_xpu()) {
      device_ = c10::Device(kXpu, index_or_current(value.toDevice().index()));
      return c10::Device(at::kCPU);
    }
    if (value.isStorage() && value.toStorage().device_type() == kXpu)
      return aliases_.to_host(value.toStorage());
    if (argument.name() == "async_op") is_async_ = value.toBool() && name_ != "c10d::barrier";
    if (argument.name() == "process_group") {
      // Each collective writes to its communicator's own buffers.
      const auto group =
          reinterpret_cast<uintptr_t>(value.toCustomClass<c10d::ProcessGroup>().get());
      ranges_.push_back({group, group + 1, true});
      return host_group(value);
    }
    const auto* alias = argument.alias_info();
    const bool is_collective = name_.starts_with("c10d::");
    const bool writes =
        is_collective ? !argument.name().starts_with("input") : alias && alias->isWrite();
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.defined()) note_device(argument, tensor);
      if (computes_) require_supported_dtype(tensor);
      if (tensor.defined() && tensor.is_xpu() && name_ != "aten::set_" && name_ != "aten::resize_")
        add_range(ranges_, tensor, writes);
      // For an XPU, autograd passes these on in any layout, and the CPU's kernel takes only one.
      const bool any_layout = name_.starts_with("aten::native_group_norm") && tensor.defined();
      return any_layout ? aliases_.to_host(tensor).contiguous() : aliases_.to_host(tensor);
    });
  }

  // As on a GPU, the only CPU tensors allowed are scalars that are read, and indices.
  void note_device(const c10::Argument& argument, const at::Tensor& tensor) {
    if (tensor.is_xpu()) {
      if (!device_) device_ = tensor.device();
      if (device_ != tensor.device()) stray_ = tensor.device();
      return;
    }
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool indexes = argument.name() == "indices" &&
                         (name_ == "aten::index" || name_ == "aten::_index_put_impl_");
    if ((tensor.dim() > 0 || written) && !indexes) stray_ = tensor.device();
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  bool computes_, is_async_ = false;
  std::vector<Range> ranges_;
  Aliases aliases_;
  std::optional<c10::Device> device_, stray_;
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  HostCall(op).run(*stack);
}

}  // namespace simulated
