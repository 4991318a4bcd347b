// Devices, streams and events. Every stream stands on one in-order SYCL queue, and order.hpp keeps
// the order that separate ones would have.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "order.hpp"

namespace simulated {

constexpr auto kXpu = c10::DeviceType::XPU;
constexpr int kMaxDevices = 64;

inline c10::DeviceIndex device_count = 0;
inline int64_t device_memory = 0;
inline bool has_fp64 = true;
inline thread_local c10::DeviceIndex current_device = 0;

inline c10::DeviceIndex index_or_current(c10::DeviceIndex index) {
  return index < 0 ? current_device : index;
}

// sycl::queue::wait_proxy, found at run time so that this library needs no SYCL to build.
struct CodeLocation {
  const char *file = "", *function = "";
  unsigned long line = 0, column = 0;
};
using QueueWait = void (*)(void* queue, const CodeLocation&);
inline QueueWait queue_wait = nullptr;
inline std::atomic<void*> queue = nullptr;

// SYCL kernels run in the background and torch's run at once. Waiting here before each of torch's
// keeps the two in the order that one stream would give.
inline void drain_queue() {
  if (void* active = queue) queue_wait(active, {});
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  struct Event {
    std::chrono::steady_clock::time_point wall;
    Clock time;
  };
  static constexpr int kPoolSize = 32;  // torch hands out so many streams in turn
  static inline thread_local c10::StreamId current_stream[kMaxDevices] = {};

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kXpu, index_or_current(device.index())}, id);
  }

  c10::DeviceType type() const override { return kXpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kXpu, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = index_or_current(device.index());
  }
  void setDevice(c10::Device device) const override {
    const int index = index_or_current(device.index());
    TORCH_CHECK(index < device_count, "The device index is out of range. It must be in [0, ",
                int(device_count), "), but got ", index, ".");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    drain_queue();
    Order::get().host_waits_for_all();
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream[index_or_current(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return stream(device, last_id++ % kPoolSize + 1);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    const auto previous = getStream(next.device());
    current_stream[next.device_index()] = next.id();
    return previous;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    drain_queue();
    Order::get().host_waits(Order::get().time(stream));
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    Order::get().record_stream(data.get(), stream);
  }

  // The queue runs dry first, so an event is complete once recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    drain_queue();
    destroyEvent(*event, 0);
    *event = new Event{std::chrono::steady_clock::now(), Order::get().time(stream)};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->wall - static_cast<Event*>(start)->wall;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) Order::get().stream_waits(stream, static_cast<Event*>(event)->time);
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) Order::get().host_waits(static_cast<Event*>(event)->time);
  }
};

inline c10::Stream current_stream(c10::DeviceIndex device = -1) {
  return DeviceGuard().getStream({kXpu, device});
}

}  // namespace simulated
