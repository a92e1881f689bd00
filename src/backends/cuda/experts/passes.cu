// Sorting and gathering, the activations that no epilogue has, and the weighted sum.
//
// The sort is a counting sort in one launch, with no exchange between blocks. Every block counts all slots,
// those before its own share apart from the rest, which tells it where each expert's rows start and where its
// own come among them. Within a share, places are handed out by atomics. Their order changes from run to run,
// but no row's result depends on its place.
#include "backends/cuda/experts/passes.hpp"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/float_chunk.cuh"

namespace nb::gpu::experts {
namespace {

using tile::FloatChunk;

constexpr int kSortThreads = 1024;
constexpr int kSmallSortThreads = 256;
constexpr int kThreads = 128;
constexpr int kBatch = 8;  // loads in flight

struct Rows {
  std::byte* data;
  int64_t pitch;

  static Rows of(const TensorView& view) { return {view.data(), view.pitch(0)}; }
  __device__ std::byte* operator[](int64_t row) const { return data + row * pitch; }
};

struct RowCopy {
  Rows from;
  Rows to;
  int unit;   // bytes that move together: 16, 4 or 1
  int units;  // in a row

  static RowCopy of(const TensorView& from, const TensorView& to) {
    const int64_t bytes = from.sizes[1] * size_of(from.dtype);
    const int64_t common = bytes | from.alignment() | to.alignment();
    const int unit = common % 16 == 0 ? 16 : (common % 4 == 0 ? 4 : 1);
    return {Rows::of(from), Rows::of(to), unit, static_cast<int>(bytes / unit)};
  }
};

struct SortParams {
  Choices choices;
  int slots;
  int share;  // of the slots, for one block
  Order order;
  RowCopy copies[2];  // the second has no units if there are no scales
};

// By all threads: the sums of `value` over the threads before this one, and over all.
__device__ inline ulonglong2 scan_block(uint64_t value) {
  __shared__ uint64_t of_warps[kSortThreads / 32];
  const auto scan_warp = [](uint64_t sum) {
#pragma unroll
    for (int reach = 1; reach < 32; reach *= 2) {
      const uint64_t lower = __shfl_up_sync(~0U, sum, reach);
      if (threadIdx.x % 32 >= reach) sum += lower;
    }
    return sum;
  };
  const uint64_t within = scan_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = within;
  __syncthreads();
  const uint64_t warps = scan_warp(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0);
  const uint64_t through_own = __shfl_sync(~0U, warps, threadIdx.x / 32);
  return {through_own - __shfl_sync(~0U, within, 31) + within - value, __shfl_sync(~0U, warps, 31)};
}

// Turns `before` into each expert's next free place. The blocks share out the writing of the table.
__device__ inline void lay_out(const SortParams& p, int* before, const int* rest) {
  const Order& order = p.order;
  uint64_t passed = 0;  // tiles in the high half, rows in the low
  for (int base = 0; base < p.choices.groups; base += blockDim.x) {
    const int expert = base + threadIdx.x;
    const int rows = expert < p.choices.groups ? before[expert] + rest[expert] : 0;
    const int tiles = ceil_div<unsigned>(rows, order.tile_rows);
    const ulonglong2 sums = scan_block(uint64_t(tiles) << 32 | round_up<unsigned>(rows, order.row_multiple));
    const auto first_row = static_cast<int>(passed + sums.x);
    const auto first_tile = static_cast<int>((passed + sums.x) >> 32);
    passed += sums.y;
    if (expert < p.choices.groups) before[expert] += first_row;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const int top = tile / Band::kTiles * Band::kTiles;
      order.bands[first_tile + tile] = {expert, first_row + top * order.tile_rows,
                                        first_row + min(rows, (top + Band::kTiles) * order.tile_rows),
                                        first_tile + top};
    }
  }
  const auto tiles = static_cast<int>(passed >> 32);
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread == 0) *order.tiles = tiles;
  for (int tile = tiles + thread; tile < order.most_tiles; tile += gridDim.x * blockDim.x)
    order.bands[tile] = {};
}

// Teams of threads, each a power of two, take the slots from `first` in turn.
template <class Unit>
__device__ inline void copy_rows(const RowCopy& copy, int top, int first, int count, const int* places) {
  constexpr int kUnits = 4;
  const int team = max(min(1 << (31 - __clz(blockDim.x / count)), static_cast<int>(blockDim.x)), 32);
  for (int index = threadIdx.x / team; index < count; index += blockDim.x / team) {
    if (places[index] < 0) continue;
    const auto* from = reinterpret_cast<const Unit*>(copy.from[(first + index) / top]);
    auto* to = reinterpret_cast<Unit*>(copy.to[places[index]]);
    for (int at = threadIdx.x % team; at < copy.units; at += kUnits * team) {
      Unit units[kUnits];
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        if (at + i * team < copy.units) units[i] = from[at + i * team];
      }
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        if (at + i * team < copy.units) to[at + i * team] = units[i];
      }
    }
  }
}

__global__ void __launch_bounds__(kSortThreads) sort_slots(const __grid_constant__ SortParams p) {
  extern __shared__ int before[];  // for each expert, its slots before this block's share; then the rest
  __shared__ int places[kSortThreads];
  int* rest = before + p.choices.groups;
  const int first = blockIdx.x * p.share;
  const int end = min(first + p.share, p.slots);
  for (int index = threadIdx.x; index < 2 * p.choices.groups; index += blockDim.x) before[index] = 0;
  __syncthreads();
  ptx::follow_previous_grid();

  int own = first + threadIdx.x < end ? p.choices[first + threadIdx.x] : -1;
  for (int base = threadIdx.x; base < p.slots; base += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = base + i * blockDim.x;
      experts[i] = slot < p.slots ? p.choices[slot] : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (experts[i] >= 0) atomicAdd((base + i * blockDim.x < first ? before : rest) + experts[i], 1);
    }
  }
  __syncthreads();
  lay_out(p, before, rest);

  for (int base = first; base < end; base += blockDim.x) {
    const int slot = base + threadIdx.x;
    if (base > first) own = slot < end ? p.choices[slot] : -1;
    __syncthreads();
    places[threadIdx.x] = own < 0 ? -1 : atomicAdd(before + own, 1);
    if (slot < end) p.order.places[slot] = places[threadIdx.x];
    __syncthreads();
    const int count = min(end - base, static_cast<int>(blockDim.x));
#pragma unroll 1
    for (const RowCopy& copy : p.copies) {
      if (copy.unit == 16) copy_rows<uint4>(copy, p.choices.top, base, count, places);
      if (copy.unit == 4) copy_rows<uint32_t>(copy, p.choices.top, base, count, places);
      if (copy.unit == 1) copy_rows<uint8_t>(copy, p.choices.top, base, count, places);
    }
  }
}

// A thread for each chunk of each row.
struct Chunks {
  int64_t rows;
  int columns;
  DType dtype;

  Launch launch() const {
    const int64_t threads = rows * ceil_div(columns, FloatChunk::kSize);
    return {.grid = static_cast<unsigned>(ceil_div(threads, kThreads)), .block = kThreads, .overlap = true};
  }

  // The row is past the last in some threads of the last block.
  __device__ void locate(int64_t& row, int& column) const {
    const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    const unsigned across = ceil_div<unsigned>(columns, FloatChunk::kSize);
    row = static_cast<int64_t>(thread / across);
    column = static_cast<int>(thread - row * across) * FloatChunk::kSize;
  }

  __device__ void store(const FloatChunk& chunk, std::byte* row, int column, bool aligned) const {
    if (aligned && dtype != DType::f32 && column + FloatChunk::kSize <= columns) {
      reinterpret_cast<uint4*>(row)[column / FloatChunk::kSize] = chunk.pack(dtype);
      return;
    }
#pragma unroll
    for (int i = 0; i < FloatChunk::kSize; ++i) {
      if (column + i < columns) tile::store_float(row, dtype, column + i, chunk.values[i]);
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    activate_rows(Chunks chunks, ActivationTerms terms, Rows from, Rows to) {
  int64_t row = 0;
  int column = 0;
  chunks.locate(row, column);
  ptx::follow_previous_grid();
  if (row >= chunks.rows) return;
  // Written so that a NaN stays.
  const auto capped = [&](float value) { return value > terms.limit ? terms.limit : value; };
  FloatChunk gate = FloatChunk::load(from[row], chunks.dtype, column);
  gate.apply(capped);
  FloatChunk factor = gate;
  if (terms.gated && chunks.columns % FloatChunk::kSize == 0) {
    factor = FloatChunk::load(from[row], chunks.dtype, chunks.columns + column);
  } else if (terms.gated) {
#pragma unroll
    for (int i = 0; i < FloatChunk::kSize; ++i)
      factor.values[i] =
          tile::load_float(from[row], chunks.dtype, chunks.columns + min(column + i, chunks.columns - 1));
  }
  const float unsloped = 1 / terms.slope;
  gate.apply(factor, [&](float value, float other) {
    const float curved = tile::activate(terms.curve, terms.slope * value) * unsloped;
    if (terms.gated) return curved * (terms.offset - capped(-capped(other)));
    return terms.squared ? curved * other : curved;
  });
  chunks.store(gate, to[row], column, true);
}

struct SumParams {
  Chunks chunks;
  Rows results;
  Rows out;
  bool aligned;
  const int* places;
  Rows weights;
  DType weight_type;
  Choices choices;

  __device__ int place_of(int slot) const {
    if (places) return __ldcg(places + slot);
    return choices[slot] < 0 ? -1 : slot;
  }
};

// All before the first product has ended when this grid starts, so the places and weights are read before the
// wait.
template <bool Wide>
__global__ void __launch_bounds__(kThreads) add_results(const __grid_constant__ SumParams p) {
  constexpr int kRows = Wide ? kBatch / 2 : kBatch;
  int64_t token = 0;
  int column = 0;
  p.chunks.locate(token, column);
  const bool present = token < p.chunks.rows;
  FloatChunk sum{};
  int first = 0;
  do {
    int places[kRows];
    float weights[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool used = present && first + i < p.choices.top;
      places[i] = used ? p.place_of(static_cast<int>(token) * p.choices.top + first + i) : -1;
      weights[i] = used ? tile::load_float(p.weights[token], p.weight_type, first + i) : 0;
    }
    if (first == 0) {
      ptx::follow_previous_grid();
    }
    std::conditional_t<Wide, FloatChunk, uint4> rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (places[i] < 0) continue;
      if constexpr (Wide) {
        rows[i] = FloatChunk::load(p.results[places[i]], DType::f32, column);
      } else {
        rows[i] = __ldcs(reinterpret_cast<const uint4*>(p.results[places[i]]) + column / FloatChunk::kSize);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (places[i] < 0) continue;
      const auto add = [&](float total, float value) { return fmaf(weights[i], value, total); };
      if constexpr (Wide) {
        sum.apply(rows[i], add);
      } else {
        sum.apply(FloatChunk::unpack(p.chunks.dtype, rows[i]), add);
      }
    }
    first += kRows;
  } while (first < p.choices.top);
  if (present) p.chunks.store(sum, p.out[token], column, p.aligned);
}

}  // namespace

Choices choices_of(const ExpertsArgs& args) {
  return {args.indices.data(), args.tokens() == 1 ? args.top() : args.indices.strides[0],
          static_cast<int>(args.top()), static_cast<int>(args.experts()), args.indices.dtype == DType::i64};
}

void sort_and_gather(const Queue& queue, const ExpertsArgs& args, const Order& order, const MatrixView& from,
                     const MatrixView& to) {
  const auto slots = static_cast<int>(args.tokens() * args.top());
  const SortParams p{.choices = choices_of(args),
                     .slots = slots,
                     .share = ceil_div(slots, queue.device().processors),
                     .order = order,
                     .copies = {RowCopy::of(from.data, to.data),
                                from.format ? RowCopy::of(from.scales, to.scales) : RowCopy{}}};
  queue.launch(sort_slots,
               {.grid = static_cast<unsigned>(ceil_div(slots, p.share)),
                .block = static_cast<unsigned>(p.share <= 4 ? kSmallSortThreads : kSortThreads),
                .shared_bytes = 2 * p.choices.groups * sizeof(int),
                .overlap = true},
               p);
}

void activate(const Queue& queue, const ActivationTerms& terms, const TensorView& from,
              const TensorView& to) {
  const Chunks chunks{to.sizes[0], static_cast<int>(to.sizes[1]), to.dtype};
  queue.launch(activate_rows, chunks.launch(), chunks, terms, Rows::of(from), Rows::of(to));
}

void add_weighted(const Queue& queue, const ExpertsArgs& args, const int* places, const TensorView& results) {
  const SumParams p{.chunks = {args.tokens(), static_cast<int>(args.outer()), args.out.dtype},
                    .results = Rows::of(results),
                    .out = Rows::of(args.out),
                    .aligned = args.out.alignment() == 16,
                    .places = places,
                    .weights = Rows::of(args.weights),
                    .weight_type = args.weights.dtype,
                    .choices = choices_of(args)};
  queue.launch(args.out.dtype == DType::f32 ? add_results<true> : add_results<false>, p.chunks.launch(), p);
}

}  // namespace nb::gpu::experts
