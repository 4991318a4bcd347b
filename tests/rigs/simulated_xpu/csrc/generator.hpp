// Random numbers: an xpu generator is a CPU generator under another device's name.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "device.hpp"

namespace simulated {

struct Generator final : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kXpu, index}, c10::DispatchKeySet(c10::DispatchKey::XPU)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < kMaxDevices; ++i) all->push_back(at::make_generator<Generator>(i));
    return all;
  }();
  return generators->at(index_or_current(index));
}

}  // namespace simulated
