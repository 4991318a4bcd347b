// Tells `Order` what torch's operators, its collectives and the host read and write.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device.hpp"

namespace simulated {

// The CPU's kernels stand in for the device's, and are then no accesses of the host's.
struct StandingIn {
  static inline thread_local int depth = 0;
  StandingIn() { ++depth; }
  ~StandingIn() { --depth; }
};

// From its first element to its last, with any gaps.
inline void add_range(std::vector<Range>& ranges, const at::Tensor& tensor, bool writes) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_meta() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch() || !tensor.numel() ||
      !tensor.storage().data())
    return;
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const auto start = reinterpret_cast<uintptr_t>(tensor.storage().data()) +
                     tensor.storage_offset() * tensor.itemsize();
  ranges.push_back({start, start + (last + 1) * tensor.itemsize(), writes});
}

// What a collective with async_op=True returns. As XCCL's, its `wait` blocks only the stream.
class AsyncWork final : public c10d::Work {
 public:
  AsyncWork(c10::intrusive_ptr<c10d::Work> gloo, Clock done)
      : gloo_(std::move(gloo)), done_(std::move(done)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    Order::get().stream_waits(current_stream(), done_);
    return gloo_->wait(timeout);
  }
  bool isCompleted() override {
    if (!gloo_->isCompleted()) return false;
    Order::get().host_waits(done_);
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    Order::get().host_waits(done_);  // a future's callbacks are not followed
    return gloo_->getFuture();
  }
  std::vector<at::Tensor> result() override { return gloo_->result(); }
  int sourceRank() const override { return gloo_->sourceRank(); }

 private:
  c10::intrusive_ptr<c10d::Work> gloo_;
  Clock done_;
};

template <class Function>
void for_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) function(value.toTensor());
  if (value.isList())
    for (const auto& element : value.toListRef()) for_tensors(element, function);
}

// Sees every operator, and takes those that work on the host's tensors alone.
inline std::unique_ptr<at::ObserverContext> note_host_accesses(const at::RecordFunction& call) {
  if (StandingIn::depth || !Order::get().touches_host() || !call.operator_name()) return nullptr;
  const std::string name = call.name();
  for (const char* reads_no_values :
       {"empty", "_like", "::new_", "::is_", "::set_", "::_to_copy", "_compatible_", "unflatten"})
    if (name.find(reads_no_values) != name.npos) return nullptr;
  const auto schema = call.operator_schema();
  const auto inputs = call.inputs();
  if (!schema || schema->arguments().size() != inputs.size()) return nullptr;
  std::vector<Range> ranges;
  bool is_the_devices = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* alias = schema->arguments()[i].alias_info();
    for_tensors(inputs[i], [&](const at::Tensor& tensor) {
      is_the_devices |= tensor.defined() && !tensor.is_cpu();
      if (!is_the_devices && (!alias || alias->isWrite())) add_range(ranges, tensor, alias);
    });
  }
  for (const auto& range : is_the_devices ? std::vector<Range>() : ranges)
    Order::get().on_host(range, name);
  return nullptr;
}

}  // namespace simulated
