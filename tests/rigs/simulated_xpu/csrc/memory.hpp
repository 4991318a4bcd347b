// Device memory and pinned memory: both are host memory, with accounts kept.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device.hpp"

namespace simulated {

// Neither allocator is ever destroyed, because tensors outlive static destructors.
class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  static DeviceAllocator& get() {
    static auto* allocator = new DeviceAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    require_room(bytes);
    return adopt(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()));
  }

  // Counts memory that a CPU kernel allocated as the current device's.
  c10::DataPtr adopt(const c10::Storage& host) {
    require_room(host.nbytes());
    Order::get().allocate(current_stream(), host.data(), host.nbytes());
    std::lock_guard lock(mutex_);
    stats_[current_device].allocated_bytes[0].increase(host.nbytes());
    stats_[current_device].reserved_bytes[0].increase(host.nbytes());
    auto* block = new Block{host, host.nbytes(), current_device};
    return {host.mutable_data(), block, release, {kXpu, current_device}};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    drain_queue();
    std::memcpy(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Order::get().record_stream(data.get(), stream);
  }
  Stats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    return stats_[device];
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    stats_[device].allocated_bytes[0].reset_accumulated();
    stats_[device].reserved_bytes[0].reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    stats_[device].allocated_bytes[0].reset_peak();
    stats_[device].reserved_bytes[0].reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    return {device_memory - stats_[device].allocated_bytes[0].current, device_memory};
  }

 private:
  struct Block {
    c10::Storage host;
    size_t bytes;
    c10::DeviceIndex device;
  };

  void require_room(size_t bytes) {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= getMemoryInfo(current_device).first,
                     "XPU out of memory. Tried to allocate ", bytes, " bytes.");
  }

  static void release(void* context) {
    // A GPU's allocator reuses a block only in stream order, so queued kernels may still use it.
    drain_queue();
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Order::get().free(block->host.data());
    std::lock_guard lock(get().mutex_);
    get().stats_[block->device].allocated_bytes[0].decrease(block->bytes);
    get().stats_[block->device].reserved_bytes[0].decrease(block->bytes);
  }

  std::mutex mutex_;
  Stats stats_[kMaxDevices];
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    void* data = c10::alloc_cpu(bytes);
    Order::get().allocate_pinned(data, bytes);
    std::lock_guard lock(mutex_);
    sizes_[static_cast<const char*>(data)] = bytes;
    return {data, data, release, at::kCPU};
  }

  bool owns(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return false;
    const auto& [start, bytes] = *std::prev(after);
    return address < start + bytes;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* data) {
    Order::get().free(data);
    std::lock_guard lock(get().mutex_);
    get().sizes_.erase(static_cast<const char*>(data));
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

}  // namespace simulated
