// Finds the span of each distinct row of a mask. Padding, causal and window masks are nothing but spans, so
// attention never reads them again and skips the keys that they hide.
#include <array>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm80/attention_rows.cuh"

namespace nb::gpu::sm80 {
namespace {

constexpr int kKeysPerThread = 16;

// A block per row; `heads` and `queries` count the distinct ones.
template <class Element>
__global__ void __launch_bounds__(1024)
    find_spans(const AttentionMask mask, unsigned heads, unsigned queries, int keys) {
  __shared__ MaskSpan of_warps[32];
  const unsigned head = blockIdx.x / queries;
  const std::byte* row = mask.values.at(head / heads, head % heads, blockIdx.x % queries);
  ptx::follow_previous_grid();
  // Until the end, `plain` counts the keys with a bias of zero.
  MaskSpan span{kNoKeys.begin, kNoKeys.end, 0};
  for (int first = static_cast<int>(threadIdx.x); first < keys; first += kKeysPerThread * blockDim.x) {
    float biases[kKeysPerThread];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      const int key = first + i * static_cast<int>(blockDim.x);
      biases[i] = key < keys ? mask_bias<Element>(row, key * mask.key_stride) : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      const int key = first + i * static_cast<int>(blockDim.x);
      if (biases[i] != -INFINITY)
        span = {min(span.begin, key), key + 1, span.plain + (biases[i] == 0 ? 1 : 0)};
    }
  }
  const auto over_warp = [](MaskSpan own) {
    own.begin = __reduce_min_sync(kAllLanes, own.begin);
    own.end = __reduce_max_sync(kAllLanes, own.end);
    own.plain = __reduce_add_sync(kAllLanes, own.plain);
    return own;
  };
  span = over_warp(span);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = span;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  span = over_warp(threadIdx.x < blockDim.x / 32 ? of_warps[threadIdx.x]
                                                 : MaskSpan{kNoKeys.begin, kNoKeys.end, 0});
  span.plain = span.plain >= span.end - span.begin ? 1 : 0;
  if (threadIdx.x == 0) reinterpret_cast<MaskSpan*>(mask.spans.data)[blockIdx.x] = span;
}

}  // namespace

AttentionMask summarize_mask(const TensorView& mask, Workspace& workspace, const Queue* queue) {
  std::array<int64_t, 3> distinct{};
  std::array<int64_t, 3> pitches{};
  int64_t rows = 1;
  for (int axis = 2; axis >= 0; --axis) {
    distinct[axis] = mask.strides[axis] == 0 ? 1 : mask.sizes[axis];
    pitches[axis] = mask.strides[axis] == 0 ? 0 : rows * int64_t{sizeof(MaskSpan)};
    rows *= distinct[axis];
  }
  const AttentionMask summary{
      HeadTensor::of(mask),
      mask.strides[3],
      mask.dtype,
      {workspace.take(rows * int64_t{sizeof(MaskSpan)}).as(), pitches[0], pitches[1], pitches[2]}};
  if (!queue) return summary;
  const int64_t keys = mask.sizes[3];
  const int64_t threads = std::clamp<int64_t>(round_up(ceil_div(keys, kKeysPerThread), 32), 32, 1024);
  const auto half = mask.dtype == DType::bf16 ? find_spans<tile::bf16> : find_spans<tile::f16>;
  queue->launch(
      mask.dtype == DType::boolean ? find_spans<bool> : (mask.dtype == DType::f32 ? find_spans<float> : half),
      {.grid = static_cast<unsigned>(rows), .block = static_cast<unsigned>(threads), .overlap = true},
      summary, static_cast<unsigned>(distinct[1]), static_cast<unsigned>(distinct[2]),
      static_cast<int>(keys));
  return summary;
}

}  // namespace nb::gpu::sm80
