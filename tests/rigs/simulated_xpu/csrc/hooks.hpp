// What ATen asks of an XPU build.
#pragma once
#include <ATen/detail/XPUHooksInterface.h>

#include "generator.hpp"
#include "memory.hpp"

namespace simulated {

struct Hooks final : at::XPUHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasXPU() const override { return device_count > 0; }
  bool isAvailable() const override { return device_count > 0; }
  std::string showConfig() const override { return "simulated XPU\n"; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex getNumGPUs() const override { return device_count; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex current_device() const override { return simulated::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  void deviceSynchronize(c10::DeviceIndex) const override { DeviceGuard().synchronizeDevice(0); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index_or_current(index));
  }
  at::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::get().owns(data); }
};

// `import torch` has already cached its do-nothing hooks for good, so ours take over their memory.
inline void replace_hooks() {
  static_assert(sizeof(Hooks) == sizeof(at::XPUHooksInterface));
  new (const_cast<at::XPUHooksInterface*>(&at::detail::getXPUHooks())) Hooks;
}

}  // namespace simulated
