// CPU tensors that share memory with xpu tensors, for the length of one operator call.
#pragma once
#include <ATen/core/Tensor.h>

#include "memory.hpp"

namespace simulated {

class Aliases {
 public:
  c10::Storage to_host(const c10::Storage& device) {
    for (const auto& known : storages_)
      if (known.device.is_alias_of(device)) return known.host;
    // The alias keeps the memory alive: a collective goes on using it after the call.
    c10::DataPtr data(
        device.mutable_data(), new c10::Storage(device),
        [](void* owner) { delete static_cast<c10::Storage*>(owner); }, at::kCPU);
    c10::Storage host(c10::Storage::use_byte_size_t(), device.nbytes(), std::move(data),
                      c10::GetCPUAllocator(), /*resizable=*/true);
    storages_.push_back({device, host});
    return host;
  }

  at::Tensor to_host(const at::Tensor& device) {
    if (!device.defined() || !device.is_xpu()) return device;
    for (const auto& known : tensors_)
      if (known.device.is_same(device)) return known.host;
    auto host = view_like(device, to_host(device.storage()), c10::DispatchKey::CPU);
    tensors_.push_back({device, host});
    return host;
  }

  at::Tensor to_device(const at::Tensor& host) {
    if (!host.defined()) return host;
    for (const auto& known : tensors_)
      if (known.host.is_same(host)) return known.device;
    return view_like(host, to_device(host.storage()), c10::DispatchKey::XPU);
  }

  // resize_, set_ and out= may have given an alias other memory or another shape.
  void write_back() {
    for (auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(DeviceAllocator::get().adopt(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      auto* impl = device.unsafeGetTensorImpl();
      if (auto storage = to_device(host.storage()); !storage.is_alias_of(device.storage()))
        impl->set_storage_keep_dtype(storage);
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  template <class T>
  struct Pair {
    T device, host;
  };

  static at::Tensor view_like(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
    auto* impl = view.unsafeGetTensorImpl();
    impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    impl->_set_conj(like.is_conj());
    impl->_set_neg(like.is_neg());
    return view;
  }

  c10::Storage to_device(const c10::Storage& host) {
    for (const auto& known : storages_)
      if (known.host.is_alias_of(host)) return known.device;
    auto& allocator = DeviceAllocator::get();
    c10::Storage device(c10::Storage::use_byte_size_t(), host.nbytes(), allocator.adopt(host),
                        &allocator, /*resizable=*/true);
    storages_.push_back({device, host});
    return device;
  }

  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<at::Tensor>> tensors_;
};

}  // namespace simulated
