// The `int8` recipe's passes over queries and keys, for the mma.sync attention kernel.
//
// q . k = (q * b) . ((k - m) / b) + q . m, for any vectors m and b. Here m is the keys' mean, and b evens
// out the channels that are wide in either factor.
// Since any choice is exact, both come from a sample of the tokens. Each token then gets its own scale.
#include <array>
#include <cfloat>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm80/attention_rows.cuh"
#include "backends/cuda/tile/encode.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "backends/cuda/tile/row_copy.cuh"
#include "core/balance.hpp"

namespace nb::gpu::sm80 {
namespace {

constexpr int kChannels = 128;
constexpr int kOwn = 8;  // channels per thread
constexpr int kRowLanes = kChannels / kOwn;
constexpr int kThreads = 512;
constexpr int kRowsAtOnce = kThreads / kRowLanes;
constexpr int kSamples = 256;
constexpr int kLeastSamples = 16;
constexpr float kHidingBias = -9e3F;  // models hide keys with -1e4, a type's lowest value or -inf
constexpr int kOwnSamples = kSamples / kRowsAtOnce;
constexpr int kOwnRows = 4;
constexpr int kQuantizingThreads = 128;
constexpr int kBlockRows = kOwnRows * kQuantizingThreads / kRowLanes;

struct Channels {
  float mean[kChannels];
  float balance[kChannels];
};

struct Int8Params {
  AttentionParams source;
  HeadTensor query;
  HeadTensor key;
  HeadTensor query_scales;
  HeadTensor key_scales;
  Channels* channels;  // per batch entry and KV head
  int dim;
  int query_blocks;  // per KV head
  int key_blocks;
};

__device__ inline int own_channel() { return static_cast<int>(threadIdx.x % kRowLanes * kOwn); }

// The thread's channels of one token. A thread loads all its pieces before it unpacks any.
__device__ inline uint4 load_piece(const AttentionParams& p, const HeadTensor& tensor, int batch, int head,
                                   int token) {
  return tile::load_16(tensor.at(batch, head, token) + 2 * own_channel(), p.key_bytes - 2 * own_channel(),
                       tensor.aligned);
}

struct Scratch {
  float sums[kRowsAtOnce][kChannels];
  float totals[kChannels];
};

// Up to kSamples of some tokens, evenly spaced.
struct Sample {
  int tokens;
  int size;
  int counted;
  const bool* left_out = nullptr;

  __device__ explicit Sample(int tokens) : tokens(tokens), size(min(tokens, kSamples)), counted(size) {}

  __device__ int token(int index) const {
    return size < kSamples ? index : static_cast<int>(int64_t{index} * tokens / kSamples);
  }
  __device__ bool counts(int index) const { return index < size && (!left_out || !left_out[index]); }
  __device__ static int own_index(int turn) {
    return static_cast<int>(threadIdx.x / kRowLanes) + turn * kRowsAtOnce;
  }

  template <class Load>
  __device__ void load_own(uint4 (&pieces)[kOwnSamples], Load load) const {
#pragma unroll
    for (int turn = 0; turn < kOwnSamples; ++turn)
      pieces[turn] = own_index(turn) < size ? load(token(own_index(turn)), own_index(turn)) : uint4{};
  }

  // Unless too few would remain to measure, as under a narrow window.
  __device__ void leave_out(const bool* flags, int count) {
    if (count == 0 || size - count < kLeastSamples) return;
    left_out = flags;
    counted = size - count;
  }
};

// Each channel's average of term(value, i) over a sample, in every thread that has it.
template <class Term>
__device__ inline void average(Scratch& scratch, float (&result)[kOwn], const Sample& sample, DType dtype,
                               const uint4 (&pieces)[kOwnSamples], Term term) {
  auto& [sums, totals] = scratch;
  float own[kOwn] = {};
#pragma unroll
  for (int turn = 0; turn < kOwnSamples; ++turn) {
    if (!sample.counts(Sample::own_index(turn))) continue;
    const auto piece = tile::FloatChunk::unpack(dtype, pieces[turn]);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] += term(piece.values[i], i);
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sums[threadIdx.x / kRowLanes][own_channel() + i] = own[i];
  __syncthreads();
  if (threadIdx.x < kChannels) {
    float total = 0;
    for (const auto& row : sums) total += row[threadIdx.x];
    totals[threadIdx.x] = is_finite(total) ? total / static_cast<float>(max(sample.counted, 1)) : 0.0F;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) result[i] = totals[own_channel() + i];
}

template <class Combine>
__device__ inline float over_row(float value, Combine combine) {
#pragma unroll
  for (int lanes = kRowLanes / 2; lanes > 0; lanes /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, lanes));
  return value;
}

__device__ inline float row_sum(float value) {
  return over_row(value, [](float a, float b) { return a + b; });
}

// Turns variances into the widths that balanced_spread takes.
__device__ inline void make_relative(float (&variances)[kOwn]) {
  float logs = 0;
  float count = 0;
#pragma unroll
  for (const float variance : variances) {
    if (variance >= FLT_MIN) logs += __log2f(variance), count += 1;
  }
  const float typical = ptx::exp2(row_sum(logs) / fmaxf(row_sum(count), 1));
#pragma unroll
  for (float& variance : variances) variance = sqrtf(variance / typical);
}

// Keys that a mask hides from all these queries are taken for padding, which may hold anything.
__device__ inline std::array<int, 3> probes(const AttentionParams& p) {
  return {0, p.queries / 2, p.queries - 1};
}

__device__ inline KeyRange keys_to_sample(const AttentionParams& p, int batch, int head) {
  const KeyRange all{0, p.length(batch)};
  if (!p.mask.spans.data) return all;
  KeyRange seen{kNoKeys.begin, kNoKeys.end};
  for (const int query : probes(p)) {
    const MaskSpan span = *p.mask.spans.at<MaskSpan>(batch, head, query);
    seen = {min(seen.begin, span.begin), max(seen.end, min(span.end, all.end))};
  }
  return seen.begin < seen.end ? seen : all;
}

__device__ inline bool is_padding(const AttentionParams& p, int batch, int head, int key) {
  if (!p.mask.spans.data) return false;
  const int64_t index = key * p.mask.key_stride;
  bool hidden = true;
  for (const int query : probes(p)) {
    const std::byte* row = p.mask.values.at(batch, head, query);
    hidden &= (p.mask.dtype == DType::boolean ? mask_bias<bool>(row, index)
                                              : tile::load_float(row, p.mask.dtype, index)) <= kHidingBias;
  }
  return hidden;
}

__global__ void __launch_bounds__(kThreads, 1) measure_channels(const __grid_constant__ Int8Params params) {
  const AttentionParams& p = params.source;
  const auto batch = static_cast<int>(blockIdx.x / p.kv_heads);
  const auto kv_head = static_cast<int>(blockIdx.x % p.kv_heads);
  ptx::follow_previous_grid();
  const KeyRange keys = keys_to_sample(p, batch, kv_head * p.group);
  Sample key_sample(keys.end - keys.begin);
  __shared__ bool padding[kSamples];
  const auto own = static_cast<int>(threadIdx.x);
  const bool padded =
      own < key_sample.size && is_padding(p, batch, kv_head * p.group, keys.begin + key_sample.token(own));
  if (own < kSamples) padding[own] = padded;
  key_sample.leave_out(padding, __syncthreads_count(padded));

  const Sample query_sample(p.queries * p.group);
  uint4 key_pieces[kOwnSamples];
  uint4 query_pieces[kOwnSamples];
  key_sample.load_own(key_pieces, [&](int token, int /*index*/) {
    return load_piece(p, p.key, batch, kv_head, keys.begin + token);
  });
  query_sample.load_own(query_pieces, [&](int row, int index) {
    return load_piece(p, p.query, batch, kv_head * p.group + index % p.group, row / p.group);
  });
  float mean[kOwn];
  float of_keys[kOwn];
  float of_queries[kOwn];
  __shared__ Scratch scratch;
  average(scratch, mean, key_sample, p.dtype, key_pieces, [](float value, int) { return value; });
  average(scratch, of_keys, key_sample, p.dtype, key_pieces,
          [&](float value, int i) { return (value - mean[i]) * (value - mean[i]); });
  average(scratch, of_queries, query_sample, p.dtype, query_pieces,
          [](float value, int) { return value * value; });
  make_relative(of_keys);
  make_relative(of_queries);
  if (threadIdx.x >= kRowLanes) return;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    params.channels[blockIdx.x].mean[own_channel() + i] = mean[i];
    params.channels[blockIdx.x].balance[own_channel() + i] = balanced_spread(of_keys[i], of_queries[i]);
  }
}

// Writes a token's codes and returns its scale, which is NaN if the token is not finite.
__device__ inline float store_codes(float (&values)[kOwn], std::byte* row, bool writes) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = ptx::max_or_nan(amax, fabsf(value));
  const float scale = f32_scale(CodeType::int8, over_row(amax, ptx::max_or_nan), INFINITY);
  const float inverse = ptx::reciprocal(scale);
#pragma unroll
  for (float& value : values) value *= inverse;
  const uint2 codes{tile::encode_word<CodeType::int8>(values), tile::encode_word<CodeType::int8>(values + 4)};
  if (writes) *reinterpret_cast<uint2*>(row + own_channel()) = codes;
  return scale;
}

// Each KV head has blocks for its queries, then blocks for its keys.
__global__ void __launch_bounds__(kQuantizingThreads, 6)
    quantize_tokens(const __grid_constant__ Int8Params params) {
  const AttentionParams& p = params.source;
  const unsigned head_index = blockIdx.x / (params.query_blocks + params.key_blocks);
  const auto block = static_cast<int>(blockIdx.x % (params.query_blocks + params.key_blocks));
  const auto batch = static_cast<int>(head_index / p.kv_heads);
  const auto kv_head = static_cast<int>(head_index % p.kv_heads);
  const bool of_keys = block >= params.query_blocks;
  ptx::follow_previous_grid();
  const int count = of_keys ? p.length(batch) : p.queries * p.group;
  const int first = (of_keys ? block - params.query_blocks : block) * kBlockRows;
  if (first >= count) return;
  const auto own_row = [&](int turn) {
    return first + turn * (kBlockRows / kOwnRows) + static_cast<int>(threadIdx.x / kRowLanes);
  };
  int2 places[kOwnRows];  // head and token
  uint4 pieces[kOwnRows];
#pragma unroll
  for (int turn = 0; turn < kOwnRows; ++turn) {
    const int row = min(own_row(turn), count - 1);
    places[turn] = of_keys || p.group == 1 ? int2{kv_head, row}
                                           : int2{kv_head * p.group + row / p.queries, row % p.queries};
    pieces[turn] = load_piece(p, of_keys ? p.key : p.query, batch, places[turn].x, places[turn].y);
  }
  const auto mean = tile::FloatChunk::load(params.channels[head_index].mean, DType::f32, own_channel());
  auto factors = tile::FloatChunk::load(params.channels[head_index].balance, DType::f32, own_channel());
  factors.apply(
      [&](float balance) { return of_keys ? ptx::reciprocal(balance) : copysignf(balance, p.scale); });
#pragma unroll
  for (int turn = 0; turn < kOwnRows; ++turn) {
    const bool writes = own_row(turn) < count && own_channel() < params.dim;
    const auto [head, token] = places[turn];
    auto piece = tile::FloatChunk::unpack(p.dtype, pieces[turn]);
    float offset = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      offset = fmaf(piece.values[i], mean.values[i], offset);
      piece.values[i] = (of_keys ? piece.values[i] - mean.values[i] : piece.values[i]) * factors.values[i];
    }
    const float scale =
        store_codes(piece.values, (of_keys ? params.key : params.query).at(batch, head, token), writes);
    if (of_keys) {
      if (writes && own_channel() == 0) *params.key_scales.at<float>(batch, head, token) = scale;
    } else {
      const QueryScale settled{ptx::max_or_nan(scale * fabsf(p.scale), kLeastUnit),
                               row_sum(offset) * p.scale};
      if (writes && own_channel() == 0) *params.query_scales.at<QueryScale>(batch, head, token) = settled;
    }
  }
}

HeadTensor take_dense(Workspace& workspace, int64_t batch, int64_t heads, int64_t tokens, int64_t bytes) {
  return {workspace.take(batch * heads * tokens * bytes).as(), heads * tokens * bytes, tokens * bytes, bytes,
          true};
}

}  // namespace

void quantize_queries_and_keys(AttentionParams& p, int dim, Workspace& workspace, const Queue* queue) {
  // A tile loads the scales of all its keys, and then hides those past the end.
  const int scaled_keys = round_up(p.keys, 8) + AttentionShape{dim, true, false}.tile_keys();
  const int64_t kv_heads = int64_t{p.batch} * p.kv_heads;
  const Int8Params params{
      .source = p,
      .query = take_dense(workspace, p.batch, p.heads(), p.queries, dim),
      .key = take_dense(workspace, p.batch, p.kv_heads, p.keys, dim),
      .query_scales = take_dense(workspace, p.batch, p.heads(), p.queries, sizeof(QueryScale)),
      .key_scales = take_dense(workspace, p.batch, p.kv_heads, scaled_keys, sizeof(float)),
      .channels = workspace.take(kv_heads * int64_t{sizeof(Channels)}).as<Channels>(),
      .dim = dim,
      .query_blocks = ceil_div(p.queries * p.group, kBlockRows),
      .key_blocks = ceil_div(p.keys, kBlockRows)};
  p.query = params.query;
  p.key = params.key;
  p.query_scales = params.query_scales;
  p.key_scales = params.key_scales;
  p.key_bytes = dim;
  if (!queue) return;
  const auto launch = [&](void (*kernel)(Int8Params), int64_t blocks, unsigned threads) {
    queue->launch(kernel, {.grid = static_cast<unsigned>(blocks), .block = threads, .overlap = true}, params);
  };
  launch(measure_channels, kv_heads, kThreads);
  launch(quantize_tokens, kv_heads * (params.query_blocks + params.key_blocks), kQuantizingThreads);
}

}  // namespace nb::gpu::sm80
