// Lion on any number of tensors in one launch.
#include "tiles.hpp"

struct Lion {
  Tiles tiles;
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float lr, lr_times_decay;
};

template <class T>
DS_XPU_INLINE void lion(const Lion& a) {
  const Tile tile = this_tile(a.tiles);
  const T* grad = tile.in<T>(tile.row.grad);
  T* param = tile.in<T>(tile.row.param);
  T* exp_avg = tile.in<T>(tile.row.exp_avg);

  tile.for_each<T>([&](auto access, int at) {
    const auto g = widen(access.read(grad + at));
    const auto p = widen(access.read(param + at));
    const auto m = widen(access.read(exp_avg + at));

    // The sign of zero is zero, as in the paper. DeepSpeed's CUDA kernel takes it for -1.
    const auto direction = sycl::sign(a.beta1 * m + a.one_minus_beta1 * g);

    access.write(param + at, narrow<T>(p - (a.lr * direction + a.lr_times_decay * p)));
    access.write(exp_avg + at, narrow<T>(a.beta2 * m + a.one_minus_beta2 * g));
  });
}

DS_XPU_KERNEL(lion_fp32, Lion, lion<float>)
DS_XPU_KERNEL(lion_fp16, Lion, lion<Fp16>)
DS_XPU_KERNEL(lion_bf16, Lion, lion<Bf16>)
