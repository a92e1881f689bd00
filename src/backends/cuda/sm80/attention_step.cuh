// How a block of the streaming kernel starts: it rotates its queries into shared memory. If the call appends,
// it does the same with its head's new key and value, and one block writes those into the cache. No block
// then needs to read them there, so none waits for another.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/sm80/attention_rows.cuh"
#include "backends/cuda/sm80/head_chunk.cuh"
#include "backends/cuda/sm80/row_team.cuh"

namespace nb::gpu::sm80 {

struct StreamBlock {
  int split;
  int batch;
  int kv_head;
  int first_head;
  int rows;

  // Neighbouring blocks read neighbouring heads of the same tokens.
  __device__ static StreamBlock of(const AttentionParams& p) {
    const int first_row = static_cast<int>(blockIdx.x % p.row_tiles) * p.tile_rows;
    const auto kv_head = static_cast<int>(blockIdx.x / p.row_tiles % p.kv_heads);
    return {static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x / p.row_tiles / p.kv_heads), kv_head,
            kv_head * p.group + first_row, min(p.tile_rows, p.group - first_row)};
  }
};

// It lies in shared memory. T is the type in which queries meet keys.
template <class T, int Dim, bool E4m3>
struct StagedRows {
  static constexpr int kRowBytes = E4m3 ? Dim : 2 * Dim;

  // As ldmatrix reads them, in the order of a tile's channels. Rows past the block's hold anything.
  alignas(16) uint32_t queries[Dim / 8][32];
  uint4 fresh[2][kRowBytes / 16];     // the new key and value, as the cache has them
  float fresh_scales[2];              // for e4m3
  float units[Streaming::kMostRows];  // from a score to a logit
  bool ends_on_fresh;                 // whether the block's last key is the new one

  // By the whole block, whose keys end at `end_key`. It waits for the previous kernel, and ends in a barrier.
  // A lane takes 8 channels, and a warp either some queries, the key or the value.
  __device__ void fill(const AttentionParams& p, const StepParams& step, const StreamBlock& block,
                       int end_key) {
    const int query_jobs = ceil_div(block.rows * kLanes, 32);
    if (!step.appends && threadIdx.x == 0) ends_on_fresh = false;
#pragma unroll 1
    for (int job = ptx::uniform(static_cast<int>(threadIdx.x / 32));
         job < query_jobs + (step.appends ? 2 : 0); job += static_cast<int>(blockDim.x / 32)) {
      const int part = max(job - query_jobs + 1, 0);
      const int row = min((job * 32 + static_cast<int>(threadIdx.x % 32)) / kLanes, block.rows - 1);
      TokenPlace place{-1, 0};
      if (part > 0) {
        place = step.slots.of(block.batch, 0);
        if (part == 1 && threadIdx.x % 32 == 0)
          ends_on_fresh = place.outer >= 0 && p.kv_lengths[block.batch] == end_key;
      }
      const auto chunk =
          read(step.rows[part], dtype(p), block.batch, part == 0 ? block.first_head + row : block.kv_head);
      if (part == 0) {
        keep_query(p, row, chunk);
      } else if (keep_fresh(part - 1, chunk);
                 place.outer >= 0 && block.split == 0 && block.first_head == block.kv_head * p.group) {
        write_fresh(p, part - 1, place, block.kv_head);
      }
    }
    ptx::follow_previous_grid();
    __syncthreads();
  }

 private:
  using Chunk = tile::FloatChunk;
  static constexpr int kLanes = Dim / Chunk::kSize;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kLanes); }
  __device__ static DType dtype(const AttentionParams& p) { return E4m3 ? p.dtype : kType; }
  static constexpr DType kType = tile::kTypeOf<T>;

  __device__ static Chunk read(const StepRows& from, DType dtype, int batch, int head) {
    const auto address = [&](const StepRows::Table& table) -> const std::byte* {
      if (table.data == nullptr) return nullptr;
      const std::byte* own =
          table.data + batch * table.batch_pitch + lane() * (table.dtype == DType::f32 ? 32 : 16);
      ptx::prefetch_to_l2(own);
      return own;
    };
    const uint4* input = from.input.at<const uint4>(batch, head, 0) + lane();
    const std::byte* tables[] = {address(from.norm_weight), address(from.cos), address(from.sin)};
    ptx::follow_previous_grid();
    const uint4 bits = __ldcg(input);
    const Chunk::Fetched weight(tables[0], from.norm_weight.dtype);
    const Chunk::Fetched cos(tables[1], from.cos.dtype);
    const Chunk::Fetched sin(tables[2], from.cos.dtype);
    Chunk chunk = Chunk::unpack(dtype, bits);
    if (from.norm_weight.data != nullptr) {
      const float factor = rms_factor(tile::lanes_sum(chunk.squares(), kLanes), Dim, from.epsilon);
      chunk.apply(weight.floats(from.norm_weight.dtype),
                  [=](float value, float by) { return value * factor * by; });
    }
    if (from.cos.data != nullptr) {
      chunk.turn(cos.floats(from.cos.dtype), sin.floats(from.cos.dtype),
                 from.halves ? chunk.turned_halves(kLanes / 2, kLanes) : chunk.turned_neighbours());
    }
    return chunk;
  }

  // Beside e4m3 keys, a row is scaled into f16's range by its largest element.
  __device__ void keep_query(const AttentionParams& p, int row, Chunk chunk) {
    float unit = p.scale;
    if constexpr (E4m3) {
      chunk = Chunk::unpack(p.dtype, chunk.pack(p.dtype));
      const int exponent = max(static_cast<int>(head_max(largest_magnitude(chunk), kLanes) >> 23), 15);
      const float factor = __int_as_float((127 + 127 + 14 - exponent) << 23);
      chunk.apply([=](float value) { return value * factor; });
      unit *= __int_as_float((exponent - 14) << 23);
    }
    units[row] = unit;
    const uint4 bits = chunk.pack(kType);
    const int vector = E4m3 ? lane() / 8 * 2 + lane() % 2 : lane() / 4;
    const int column = 4 * row + (E4m3 ? lane() / 2 : lane()) % 4;
    int at = 4 * vector;
    for (const uint32_t pair : {bits.x, bits.y, bits.z, bits.w}) queries[at++][column] = pair;
  }

  using Stored = std::conditional_t<E4m3, uint2, uint4>;

  __device__ Stored& own_fresh(int part) { return reinterpret_cast<Stored*>(fresh[part])[lane()]; }

  __device__ void keep_fresh(int part, const Chunk& chunk) {
    if constexpr (E4m3) {
      const float scale = head_scale(largest_magnitude(chunk), kLanes);
      fresh_scales[part] = scale;
      own_fresh(part) = e4m3_codes(chunk, scale);
    } else {
      own_fresh(part) = chunk.pack(kType);
    }
  }

  __device__ void write_fresh(const AttentionParams& p, int part, TokenPlace place, int head) {
    if (threadIdx.x % 32 >= kLanes) return;
    (part == 0 ? p.key : p.value).at<Stored>(place.outer, head, place.token)[lane()] = own_fresh(part);
    if (E4m3 && lane() == 0)
      *(part == 0 ? p.key_scales : p.value_scales).at<float>(place.outer, head, place.token) =
          fresh_scales[part];
  }
};

}  // namespace nb::gpu::sm80
