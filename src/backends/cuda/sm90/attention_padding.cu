#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/sm90/attention_padding.hpp"
#include "backends/cuda/tile/element.cuh"

namespace nb::gpu::sm90 {
namespace {

constexpr int kScanThreads = 1024;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kComparingWarps = kWarps - 1;
constexpr int kComparingRegisters = 64;  // which leave room on an SM for a block of the 8-bit recipes' sample

struct Tensor {
  std::byte* data;
  int64_t pitches[4];
  int row_bytes;

  explicit Tensor(const TensorView& view)
      : data(view.data()),
        pitches{view.pitch(0), view.pitch(1), view.pitch(2), view.pitch(3)},
        row_bytes(static_cast<int>(view.sizes[3] * size_of(view.dtype))) {}

  template <class T = std::byte>
  __device__ T* row(int batch, int head, int token) const {
    return reinterpret_cast<T*>(data + batch * pitches[0] + head * pitches[1] + token * pitches[2]);
  }
};

struct MaskParams {
  tile::AttentionSchedule schedule;
  Tensor mask;
  DType dtype;
  int block_keys;
  tile::Padding* paddings;
  int* order;
  bool* blind;

  // What the mask adds to a score.
  __device__ float bias(int batch, int query, int key) const {
    const std::byte* element = mask.row(batch, 0, query) + key * mask.pitches[3];
    if (dtype != DType::boolean) return tile::load_float(element, dtype, 0);
    return *element != std::byte{0} ? 0 : -INFINITY;
  }

  // By a whole warp: the row that the others must equal. A query that sees its own key is not padding, so
  // each lane tries one, from the first to the last. If all of those are hidden, they try every one.
  __device__ int model_row(int batch) const {
    constexpr float kHidden = -65504;  // the least f16
    const int last = max(min(schedule.queries, schedule.length(batch)) - 1, 0);
    const auto lane = static_cast<int>(threadIdx.x % 32);
    auto row = static_cast<int>(int64_t{last} * lane / 31);
    float own = bias(batch, row, row);
    if (__all_sync(0xffffffffU, own <= kHidden)) {
      for (int first = 0; first <= last && !__any_sync(0xffffffffU, own == 0); first += 32) {
        row = min(first + lane, last);
        own = bias(batch, row, row);
      }
    }
    return __reduce_max_sync(0xffffffffU, own == 0 ? row : 0);
  }
};

// By a whole block, for all of its threads.
__device__ inline int64_t block_max(int64_t value) {
  __shared__ int64_t result;
  __syncthreads();
  value =
      cub::BlockReduce<int64_t, kScanThreads>().Reduce(value, [](int64_t a, int64_t b) { return max(a, b); });
  if (threadIdx.x == 0) result = value;
  __syncthreads();
  return result;
}

// What a mask does to a run of keys.
struct Tally {
  tile::KeySpan kept;
  int untouched;
  int biased;  // by more than the least float
  int last_touched;
};

// One block per batch entry, in which each thread has a run of keys.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ MaskParams params) {
  const tile::AttentionSchedule& schedule = params.schedule;
  const int batch = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  ptx::follow_previous_grid();
  const int length = schedule.length(batch);
  const int row = params.blind == nullptr ? 0 : params.model_row(batch);

  const int each = ceil_div(length, kScanThreads);
  const int begin = thread * each;
  const int end = min(begin + each, length);
  const float least = params.dtype == DType::f16 ? -65504.0F : -0x1.fep127F;
  const Tally empty{{schedule.keys, 0}, 0, 0, -1};
  const auto join = [](const Tally& a, const Tally& b) {
    return Tally{{min(a.kept.begin, b.kept.begin), max(a.kept.end, b.kept.end)},
                 a.untouched + b.untouched,
                 a.biased + b.biased,
                 max(a.last_touched, b.last_touched)};
  };
  Tally before = empty;
#pragma unroll 4
  for (int key = begin; key < end; ++key) {
    const float bias = params.bias(batch, row, key);
    before = join(before, {bias == -INFINITY ? empty.kept : tile::KeySpan{key, key + 1}, bias == 0,
                           bias != 0 && !(bias <= least), bias == 0 ? -1 : key});
  }
  Tally all{};
  cub::BlockScan<Tally, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>().ExclusiveScan(before, before, empty, join,
                                                                                  all);
  const int span = all.kept.end - all.kept.begin;
  if (params.order == nullptr) {
    if (thread == 0) params.paddings[batch] = {all.kept, all.untouched < span};
    return;
  }

  int64_t longest = 0;  // a run of untouched keys: its length, over its end
  for (int key = begin, touched = before.last_touched; key < end; ++key) {
    if (params.bias(batch, row, key) != 0) touched = key;
    longest = max(longest, int64_t{key - touched} << 32 | (key + 1));
  }
  longest = block_max(longest);
  const int run = static_cast<int>(longest >> 32);
  const int run_end = run == 0 ? 0 : static_cast<int>(longest);
  // A block that starts before the first key gets zeros there.
  const int in_place = run == all.untouched && run == run_end ? run : run - run % params.block_keys;
  int* order = params.order + int64_t{batch} * schedule.keys;
  for (int key = begin, index = before.untouched; key < end; ++key) {
    if (params.bias(batch, row, key) != 0) continue;
    if (key < run_end - in_place) order[index] = key;
    if (key >= run_end) order[index - in_place] = key;
    ++index;
  }
  if (thread != 0) return;
  // The least float hides a key only beside one that it leaves alone.
  if (params.blind != nullptr) all.kept = {0, length};
  const bool holes = all.biased > 0 || (all.untouched == 0 && span > 0);
  params.paddings[batch] = {all.kept, holes, all.untouched, all.untouched - in_place,
                            run_end - all.untouched};
}

// The aligned vectors of a mask's row. Unless all rows are aligned, they leave a word's room at both ends,
// for `load_unaligned` in another row, and so up to 19 bytes.
template <bool Aligned>
struct RowVectors {
  static constexpr int kMargin = Aligned ? 0 : 4;

  const uint8_t* row;
  unsigned lead;  // bytes before the first
  unsigned count;

  __device__ RowVectors(const Tensor& mask, int batch, int query)
      : row(mask.row<uint8_t>(batch, 0, query)),
        lead(Aligned ? 0 : kMargin + -(reinterpret_cast<uintptr_t>(row) + kMargin) % sizeof(uint4)),
        count((mask.row_bytes - lead - kMargin) / sizeof(uint4)) {}

  __device__ const uint4* first() const { return reinterpret_cast<const uint4*>(row + lead); }
  __device__ unsigned bytes() const { return count * sizeof(uint4); }
};

// Reads up to four bytes around the vector too.
__device__ inline uint4 load_unaligned(const uint8_t* from) {
  const auto offset = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from) % 4);
  const auto* words = reinterpret_cast<const uint32_t*>(from - offset);
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * offset); };
  return {word(0), word(1), word(2), word(3)};
}

// Runs beside the scan, whose verdict it may then overturn. The warps of a batch entry's blocks take its rows
// in turn. One more warp lets the next launch start when the scan has ended.
template <bool Aligned>
__global__ void __maxnreg__(kComparingRegisters)
    compare_rows_kernel(const __grid_constant__ MaskParams params, int blocks_per_entry) {
  constexpr int kInFlight = Aligned ? 9 : 5;
  constexpr unsigned kPrefetchedBytes = 8192;  // of a warp's next row
  const int queries = params.schedule.queries;
  const int batch = tile::divide(blockIdx.x, blocks_per_entry);
  const unsigned lane = threadIdx.x % 32;
  if (threadIdx.x / 32 == kComparingWarps) return ptx::follow_previous_grid();

  uint32_t hidden = 0;  // four bytes of a row that hides every key
  if (params.dtype == DType::f32) hidden = __float_as_uint(-INFINITY);
  if (params.dtype == DType::bf16 || params.dtype == DType::f16)
    hidden = tile::pack2(params.dtype, -INFINITY, -INFINITY);
  const uint8_t* model = params.mask.row<uint8_t>(batch, 0, params.model_row(batch));
  bool holes = false;
  for (int query = tile::remainder(blockIdx.x, blocks_per_entry) * kComparingWarps +
                   static_cast<int>(threadIdx.x / 32);
       query < queries && !holes; query += blocks_per_entry * kComparingWarps) {
    const RowVectors<Aligned> own(params.mask, batch, query);
    uint32_t differs = 0;
    uint32_t sees = 0;
    if (const int next = query + blocks_per_entry * kComparingWarps; next < queries && lane == 0) {
      const RowVectors<Aligned> coming(params.mask, batch, next);
      ptx::bulk_prefetch(coming.first(), min(coming.bytes(), kPrefetchedBytes));
    }
    uint32_t ends[2] = {};  // a byte before the vectors, and one after them
    const unsigned places[2] = {lane, min(own.lead + own.bytes() + lane, params.mask.row_bytes - 1U)};
    if constexpr (!Aligned) ends[0] = own.row[places[0]], ends[1] = own.row[places[1]];
#pragma unroll 1
    for (unsigned first = lane; first < own.count; first += 32 * kInFlight) {
      const auto index = [&](int i) { return min(first + 32 * i, own.count - 1); };
      uint4 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = __ldcs(own.first() + index(i));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint8_t* same = model + own.lead + index(i) * sizeof(uint4);
        const uint4 a = loaded[i];
        const uint4 b = Aligned ? *reinterpret_cast<const uint4*>(same) : load_unaligned(same);
        differs |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
        sees |= (a.x ^ hidden) | (a.y ^ hidden) | (a.z ^ hidden) | (a.w ^ hidden);
      }
    }
#pragma unroll
    for (int end = 0; !Aligned && end < 2; ++end) {
      differs |= ends[end] ^ model[places[end]];
      sees |= ends[end] ^ (hidden >> places[end] % 4 * 8 & 0xffU);
    }
    const bool blind = __reduce_or_sync(0xffffffffU, sees) == 0;
    holes = !blind && __reduce_or_sync(0xffffffffU, differs) != 0;
    if (lane == 0) params.blind[batch * queries + query] = blind;
  }
  ptx::wait_for_previous_grid();
  if (holes && lane == 0) params.paddings[batch].holes = true;
}

struct GatherParams {
  tile::AttentionSchedule schedule;
  Tensor from[2];  // K and V
  Tensor to[2];
  int kv_heads;
  int parts;  // blocks per KV head
  bool beside;
};

// blockIdx.y is the tensor, and 16 lanes copy each row.
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ GatherParams params) {
  constexpr int kRows = kThreads / 16;
  const int head = tile::divide(blockIdx.x, params.parts);
  const int batch = tile::divide(head, params.kv_heads);
  const int kv_head = tile::remainder(head, params.kv_heads);
  const Tensor& from = params.from[blockIdx.y];
  if (!params.beside) ptx::wait_for_previous_grid();
  ptx::release_next_grid();
  const tile::Padding& padding = params.schedule.paddings[batch];
  const int count = padding.holes ? 0 : padding.gathered;
  for (unsigned chunk = threadIdx.x % 16; chunk < from.row_bytes / sizeof(uint4); chunk += 16) {
    constexpr int kInFlight = 4;
    const int step = params.parts * kRows;
    for (int first = tile::remainder(blockIdx.x, params.parts) * kRows + static_cast<int>(threadIdx.x / 16);
         first < count; first += kInFlight * step) {
      uint4 bits[kInFlight]{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step < count)
          bits[i] =
              from.row<uint4>(batch, kv_head, params.schedule.source_key(batch, first + i * step))[chunk];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step < count)
          params.to[blockIdx.y].row<uint4>(batch, kv_head, first + i * step)[chunk] = bits[i];
      }
    }
  }
  // So that whoever waits for this grid has waited for that one. The other blocks leave their room to the
  // next.
  if (blockIdx.x == 0) ptx::wait_for_previous_grid();
}

struct ClearParams {
  tile::AttentionSchedule schedule;
  const bool* blind;
  Tensor out;
  float* lse;
  const float* sinks;
};

// A warp per query. It runs beside the launch that applies a mask with holes, and only one of them writes.
__global__ void __launch_bounds__(kThreads) clear_kernel(const __grid_constant__ ClearParams params) {
  const tile::AttentionSchedule& schedule = params.schedule;
  const int number = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  const int batch = tile::divide(number, schedule.queries);
  const int query = tile::remainder(number, schedule.queries);
  const unsigned lane = threadIdx.x % 32;
  ptx::release_next_grid();
  const bool blind = batch < schedule.batch && params.blind[number];
  bool holes = false;
  for (unsigned entry = lane; entry < schedule.batch; entry += 32) holes |= schedule.paddings[entry].holes;
  const bool clears = !__any_sync(0xffffffffU, holes) && blind;
  for (int head = 0; clears && head < schedule.heads; ++head) {
    if (lane < params.out.row_bytes / sizeof(uint4)) params.out.row<uint4>(batch, head, query)[lane] = {};
    if (params.lse == nullptr || lane != 0) continue;
    params.lse[(int64_t{batch} * schedule.heads + head) * schedule.queries + query] =
        params.sinks == nullptr ? -INFINITY : params.sinks[head];
  }
  if (blockIdx.x == 0) ptx::wait_for_previous_grid();
}

tile::AttentionSchedule schedule_of(const AttentionArgs& args, const Padded& padded) {
  auto schedule = tile::AttentionSchedule::of(args, 1, 0);
  schedule.paddings = padded.paddings;
  schedule.order = padded.order;
  return schedule;
}

}  // namespace

bool may_only_pad(const AttentionProblem& problem) {
  constexpr int kLeastTokens = 1024;  // below which the launches cost more than they can save
  if (!problem.mask_per_query) return problem.mask.has_value();
  return problem.visibility == Visibility() && std::min(problem.queries, problem.keys) >= kLeastTokens &&
         std::max(problem.batch * problem.queries, problem.keys * 4) <= tile::kMaxTokens;
}

Padded Padded::lay_out(const AttentionArgs& args, Workspace& workspace) {
  if (!args.mask || (args.mask->sizes[1] > 1 && args.mask->strides[1] != 0)) return {};
  const AttentionProblem problem = describe(args);
  if (!may_only_pad(problem) || (problem.mask_per_query && args.mask->strides[3] != 1)) return {};
  Padded padded{workspace.take(problem.batch * sizeof(tile::Padding)).as<tile::Padding>()};
  if (args.visibility.by_position()) return padded;
  padded.order = take_dense(workspace, DType::i32, {problem.batch, problem.keys}).data<int>();
  padded.keys = take_like(workspace, args.key);
  padded.values = take_like(workspace, args.value);
  if (problem.mask_per_query) padded.blind = workspace.take(problem.batch * problem.queries).as<bool>();
  return padded;
}

void Padded::prepare(const AttentionArgs& args, const Queue& queue, int block_keys) const {
  const tile::AttentionSchedule schedule = schedule_of(args, *this);
  const MaskParams params{schedule, Tensor(*args.mask), args.mask->dtype, block_keys, paddings, order, blind};
  queue.launch(scan_kernel,
               {.grid = static_cast<unsigned>(schedule.batch), .block = kScanThreads, .overlap = true},
               params);
  if (blind != nullptr) {
    const bool aligned = args.mask->alignment() == 16 && params.mask.row_bytes % 16 == 0;
    const int blocks = std::clamp(queue.device().processors / schedule.batch, 1,
                                  ceil_div(schedule.queries, kComparingWarps));
    queue.launch(aligned ? compare_rows_kernel<true> : compare_rows_kernel<false>,
                 {.grid = static_cast<unsigned>(schedule.batch * blocks), .block = kThreads, .overlap = true},
                 params, blocks);
  }
}

void Padded::gather(const AttentionArgs& args, const Queue& queue, bool beside) const {
  if (order == nullptr) return;
  const tile::AttentionSchedule schedule = schedule_of(args, *this);
  const int kv_heads = static_cast<int>(args.key.sizes[1]);
  const int parts = std::min(ceil_div(2 * queue.device().processors, schedule.batch * kv_heads),
                             ceil_div(schedule.keys, 64));
  queue.launch(gather_kernel,
               {.grid = {static_cast<unsigned>(schedule.batch * kv_heads * parts), 2},
                .block = kThreads,
                .overlap = true},
               {schedule,
                {Tensor(args.key), Tensor(args.value)},
                {Tensor(keys), Tensor(values)},
                kv_heads,
                parts,
                beside});
}

void Padded::clear_blind_rows(const AttentionArgs& args, const Queue& queue) const {
  if (blind == nullptr) return;
  queue.launch(
      clear_kernel,
      {.grid = static_cast<unsigned>(ceil_div(args.query.sizes[0] * args.query.sizes[2], kWarps)),
       .block = kThreads,
       .overlap = true},
      {schedule_of(args, *this), blind, Tensor(args.out), args.lse ? args.lse->data<float>() : nullptr,
       args.sinks ? args.sinks->data<const float>() : nullptr});
}

}  // namespace nb::gpu::sm90
