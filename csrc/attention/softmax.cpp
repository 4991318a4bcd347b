// What lies between attention's matrix products, for one tile of scores. A work-group takes a row.
//
// A row holds every key that its query may see, so the backward kernel needs nothing from the
// forward one: it finds the row's maximum and sum again.
#include "noise.hpp"
#include "team.hpp"

DS_XPU_SHARED constexpr int32_t kKeysPerPack = 8;

DS_XPU_SHARED struct Arguments {
  Address scores;    // fp32, by sequence, head, query and key
  Address upstream;  // fp32, the gradient of the probabilities
  Address probabilities;
  Address gradient;  // of the scores
  Address spans;     // for each sequence and query, the first key it sees and the one past its last
  Address bias;      // fp32, or null
  Address seed;      // two words, or null for no dropout
  int64_t span_stride;
  int64_t bias_sequence_stride;
  int64_t bias_head_stride;
  int64_t bias_query_stride;
  int64_t first_row;  // counted over the whole call, so that dropout does not depend on the tiles
  int64_t all_queries;
  int32_t heads;
  int32_t queries;
  int32_t keys;  // a multiple of kKeysPerPack
  int32_t first_key;
  uint32_t dropped_below;
  float scale;
  float gain;  // of the probabilities that are written, which fp16 would lose in a long row
};

constexpr int N = kKeysPerPack;
using Pack = Floats<N>;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

struct Row {
  int64_t start;
  const float* bias;
  int first, last;  // within the tile
  uint32_t noise, key_noise;
};

DS_XPU_INLINE Row this_row(const Arguments& a) {
  const uint32_t index = work_group_index(), all_heads = index / a.queries;
  const uint32_t query = index % a.queries, sequence = all_heads / a.heads;
  const int32_t* span = global<int32_t>(a.spans) + sequence * a.span_stride + 2 * query;
  Row row{int64_t(index) * a.keys};
  row.bias = global<float>(a.bias) + sequence * a.bias_sequence_stride +
             all_heads % a.heads * a.bias_head_stride + query * a.bias_query_stride;
  row.first = span[0] - a.first_key;
  row.last = span[1] - a.first_key;
  if (a.seed) {
    const uint32_t* seed = global<uint32_t>(a.seed);
    const int64_t number = a.first_row + all_heads * a.all_queries + query;
    row.noise = scramble(scramble(seed[0] + uint32_t(number >> 32)) + uint32_t(number));
    row.key_noise = seed[1] + a.first_key;
  }
  return row;
}

DS_XPU_INLINE Pack logits(const Arguments& a, const Row& row, int at) {
  Pack x = Whole<N>{}.read(global<float>(a.scores) + row.start + at) * a.scale;
  if (a.bias) x += Whole<N>{}.read(row.bias + at);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = at + i < row.first || at + i >= row.last ? kHidden : x[i];
  return x;
}

DS_XPU_INLINE Pack after_dropout(const Arguments& a, const Row& row, int at, Pack values) {
  if (a.seed) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t draw = scramble(scramble(row.key_noise + at + i) ^ row.noise);
      values[i] = draw < a.dropped_below ? 0 : values[i];
    }
  }
  return values;
}

DS_XPU_INLINE Pack upstream(const Arguments& a, const Row& row, int at) {
  return after_dropout(a, row, at, Whole<N>{}.read(global<float>(a.upstream) + row.start + at));
}

// The sum of exp(logit - top) over some keys, and the same weighted by their gradients.
struct Sums {
  float top, plain, weighted;
};

// The lowest number and not -inf, so that a wholly masked row makes no NaN.
constexpr Sums kNoKeys{std::numeric_limits<float>::lowest(), 0, 0};

DS_XPU_INLINE Sums merged(Sums a, Sums b) {
  const Sums high = a.top < b.top ? b : a, low = a.top < b.top ? a : b;
  const float factor = sycl::exp(low.top - high.top);
  return {high.top, high.plain + low.plain * factor, high.weighted + low.weighted * factor};
}

DS_XPU_INLINE Pack exponentials(Pack x, float top) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = sycl::exp(x[i] - top);
  return x;
}

template <class T, bool kBackward>
DS_XPU_INLINE void softmax(const Arguments& a) {
  const Row row = this_row(a);
  const auto is_seen = [&](int at) { return at + N > row.first && at < row.last; };
  Sums sums = kNoKeys;
#pragma unroll 1
  for (int at = item_index() * N; at < a.keys; at += item_count() * N) {
    if (!is_seen(at)) continue;
    const Pack x = logits(a, row, at);
    float top = kNoKeys.top;
#pragma unroll
    for (int i = 0; i < N; ++i) top = sycl::fmax(top, x[i]);
    const Pack e = exponentials(x, top);
    sums = merged(sums, {top, sum_of(e), kBackward ? sum_of(e * upstream(a, row, at)) : 0});
  }
  sums = reduce_over_team(sums, item_count(), [](Sums a, Sums b) { return merged(a, b); });
  const float reciprocal = sums.plain == 0 ? 0 : 1 / sums.plain;

#pragma unroll 1
  for (int at = item_index() * N; at < a.keys; at += item_count() * N) {
    Pack p(0), gradient(0);
    if (is_seen(at)) {
      p = exponentials(logits(a, row, at), sums.top) * reciprocal;
      if constexpr (kBackward) gradient = p * (upstream(a, row, at) - sums.weighted * reciprocal);
      p = after_dropout(a, row, at, p * a.gain);
    }
    Whole<N>{}.write(global<T>(a.probabilities) + row.start + at, narrow<T>(p));
    if constexpr (kBackward)
      Whole<N>{}.write(global<T>(a.gradient) + row.start + at, narrow<T>(gradient));
  }
}

DS_XPU_KERNEL(softmax_fp32, softmax<float, false>)
DS_XPU_KERNEL(softmax_fp16, softmax<Fp16, false>)
DS_XPU_KERNEL(softmax_bf16, softmax<Bf16, false>)
DS_XPU_KERNEL(softmax_backward_fp32, softmax<float, true>)
DS_XPU_KERNEL(softmax_backward_fp16, softmax<Fp16, true>)
DS_XPU_KERNEL(softmax_backward_bf16, softmax<Bf16, true>)
