// Orders tokens so that each block holds similar ones.
//
// A pass sorts segments of tokens by their leaves in a tree of each. The tree halves a sample along the
// direction in which it spreads most, and then each half. Keys are alike if they give the same scores, so
// their channels count by the queries', and the reverse.
#include <bit>

#include "backends/cuda/sm90/sparse/rows.cuh"

namespace nb::gpu::sm90 {
namespace {

using tile::FloatChunk;

constexpr int kMostDepth = std::bit_width(unsigned{kTreeLeaves}) - 1;
constexpr int kTreeRows = 512;  // and threads, in the first pass. The second has half

// A run of blocks that a pass sorts.
struct Segment {
  const Side& side;
  int pass;
  int blocks;  // of a whole one
  int number;

  __device__ static Segment numbered(const Side& side, int pass, int number) {
    return {side, pass, pass == 0 ? side.tokens.blocks : side.tokens.segment_blocks, number};
  }
  __device__ static Segment holding(const Side& side, int pass, int block) {
    return numbered(side, pass, pass == 0 ? 0 : block / side.tokens.segment_blocks);
  }

  __device__ int first_block() const { return number * blocks; }
  __device__ int end_block() const { return min(first_block() + blocks, side.tokens.blocks); }
  __device__ int depth() const {
    return min(32 - __clz((pass == 0 ? side.tokens.segments() : blocks) - 1), kMostDepth);
  }
  __device__ int64_t first_node() const {
    return (int64_t{side.head.index} * side.tokens.segments() + number) * kTreeLeaves;
  }
  // Before the pass. It is negative past the last.
  __device__ int token(int place) const {
    if (place >= side.tokens.count) return -1;
    return pass == 0 ? place : side.tokens.orders[0][side.start() + place];
  }
};

// A channel's mean and variance over some scattered tokens of `heads` from `head` on.
template <class T>
__device__ float2 moments(const HeadSource& source, Head head, int heads, int tokens, int channel) {
  constexpr int kRows = 64;
  if (channel >= source.dim) return {};
  const auto at = [&](int row) {
    return tile::load_float(source.at(head.batch, head.head + row * heads / kRows,
                                      static_cast<int>(scattered(row, tokens)), channel),
                            tile::kTypeOf<T>, 0);
  };
  const float origin = at(0);
  float2 sums{};
#pragma unroll 21
  for (int row = 1; row < kRows; ++row) {
    const float value = at(row) - origin;
    sums = {sums.x + value / kRows, sums.y + value * value / kRows};
  }
  return {origin + sums.x, fmaxf(sums.y - sums.x * sums.x, 0)};
}

template <class T, int Dim>
struct Tree {
  static constexpr int kChunks = Dim / 8;
  static constexpr int kLaneChannels = Dim / 32;

  float weights[Dim];
  float variances[2][Dim];                             // of the tokens, and of the values
  alignas(16) float directions[kTreeLeaves / 2][Dim];  // of one level's nodes
  alignas(16) uint32_t ranks[kTreeRows];
  float projections[kTreeRows];
  int order[kTreeRows];        // each node has a run of the sample's rows
  uint4 rows[1][kChunks + 1];  // one for each thread

  __device__ uint4* row(int index) { return rows[0] + index * (kChunks + 1); }

  __device__ float project(int index, const float* direction) {
    float sums[2] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      FloatChunk terms = floats<T>(row(index)[chunk]);
      const FloatChunk along = FloatChunk::load(direction, DType::f32, 8 * chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i % 2] = fmaf(terms.values[i], along.values[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  // By a warp, with a few steps of the power method on 32 of a node's rows.
  __device__ void find_direction(int node, int size, uint32_t* to) {
    constexpr int kSteps = 2;
    const int own = order[node * size + lane() * size / 32];
    float along = static_cast<float>(lane());
    uint32_t pairs[kLaneChannels / 2];
#pragma unroll 1
    for (int step = 0; step <= kSteps; ++step) {
      if (step > 0) along = project(own, directions[node]);
      along -= tile::lanes_sum(along) / 32;
      float sums[kLaneChannels] = {};
#pragma unroll 16
      for (int other = 0; other < 32; ++other) {
        const float factor = __shfl_sync(~0U, along, other);
        const auto* words = reinterpret_cast<const uint32_t*>(row(__shfl_sync(~0U, own, other)));
#pragma unroll
        for (int i = 0; i < kLaneChannels; i += 2) {
          const float2 pair = tile::unpack2<T>(words[16 * i + lane()]);
          sums[i] = fmaf(pair.x, factor, sums[i]);
          sums[i + 1] = fmaf(pair.y, factor, sums[i + 1]);
        }
      }
      const auto channel = [](int i) { return i / 2 * 64 + 2 * lane() + i % 2; };
      float most = FLT_MIN;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) most = fmaxf(most, fabsf(sums[i] *= weights[channel(i)]));
      const float inverse = 1 / warp_amax(most);
#pragma unroll
      for (int i = 0; i < kLaneChannels; i += 2) {
        pairs[i / 2] = tile::pack2<T>(sums[i] * inverse, sums[i + 1] * inverse);
        *reinterpret_cast<float2*>(directions[node] + channel(i)) = tile::unpack2<T>(pairs[i / 2]);
      }
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels / 2; ++i) to[32 * i + lane()] = pairs[i];
  }

  // By a warp: whether the root's direction has little more than a mean channel's share of the spread.
  __device__ bool is_flat(int dim) const {
    constexpr float kLeastShares = 2.2F;
    float total = 0;
    float length = 0;
    for (int channel = lane(); channel < Dim; channel += 32) {
      total += weights[channel] * variances[0][channel];
      if (weights[channel] > 0) length += directions[0][channel] * directions[0][channel] / weights[channel];
    }
    float2 sums{};
    for (int index = lane(); index < kTreeRows; index += 32) {
      const float value = projections[index] - projections[0];
      sums = {sums.x + value / kTreeRows, sums.y + value * value / kTreeRows};
    }
    const float mean = tile::lanes_sum(sums.x);
    return !((tile::lanes_sum(sums.y) - mean * mean) / tile::lanes_sum(length) * static_cast<float>(dim) >
             kLeastShares * tile::lanes_sum(total));
  }

  // By the whole block, before a barrier. The first pass finds what the later ones need of the channels.
  __device__ void weigh_channels(const SparseParams& p, const Side& side, int pass) {
    const int channel = static_cast<int>(threadIdx.x) % Dim;
    const int job = static_cast<int>(threadIdx.x) / Dim;
    const Head head = side.head;
    float& kept = side.tokens.weights[head.index * Dim + channel];
    if (pass > 0) {
      if (job == 0) weights[channel] = kept;
      return;
    }
    if (job >= (side.of_keys ? 3 : 2)) return;
    const int group = p.queries.heads / p.keys.heads;
    const Tokens& tokens = job == 0 ? (side.of_keys ? p.queries : p.keys) : side.tokens;
    const Head other = side.of_keys ? Head::at(head.index * group, p.queries.heads) : p.kv_head(head);
    const auto [mean, variance] = moments<T>(job == 2 ? p.values : tokens.given, job == 0 ? other : head,
                                             job == 0 && side.of_keys ? group : 1, tokens.count, channel);
    if (job == 0) kept = weights[channel] = (variance + (side.of_keys ? mean * mean : 0)) * p.scale * p.scale;
    if (job > 0) variances[job - 1][channel] = variance;
    if (job == 2) p.value_moments[head.index * 2 * Dim + channel] = mean;
  }
};

// A block for each segment.
template <class T, int Dim>
__global__ void __launch_bounds__(kTreeRows, Dim == 64 ? 2 : 1)
    grow_trees(const __grid_constant__ SparseParams p, int pass) {
  auto& tree = shared<Tree<T, Dim>>();
  const Side side = Side::of(p);
  const Segment segment = Segment::numbered(side, pass, static_cast<int>(blockIdx.x));
  const auto thread = static_cast<int>(threadIdx.x);
  const auto rows = static_cast<int>(blockDim.x);
  ptx::follow_previous_grid();
  if (pass == 0 && blockIdx.y == 0 && thread == 0) *p.sparse_heads = *p.dense_heads = 0;
  if (segment.first_block() >= side.tokens.blocks || (pass > 0 && side.is_flat())) return;

  const int first = segment.first_block() * kSparseBlock;
  const int count = min(segment.end_block() * kSparseBlock, side.tokens.count) - first;
  const int token =
      segment.token(first + static_cast<int>((int64_t{thread} * count + scattered(thread, count)) / rows));
#pragma unroll
  for (int at = lane(), i = 0; i < Dim / 8; ++i, at += 32) {
    const int row = at / (Dim / 8);
    const int chunk = at % (Dim / 8);
    side.tokens.given.copy(side.head.batch, side.head.head, __shfl_sync(~0U, token, row), 8 * chunk,
                           tree.row(32 * warp() + row) + chunk);
  }
  tree.order[thread] = thread;
  tree.weigh_channels(p, side, pass);
  await_copies();
  if (pass == 0 && side.of_keys && warp() == 1) {
    float sum = 0;
    for (int channel = lane(); channel < Dim; channel += 32) sum += tree.variances[1][channel];
    sum = tile::lanes_sum(sum);
    if (lane() == 0) p.value_moments[(2 * side.head.index + 1) * Dim] = sum;
  }

#pragma unroll 1
  for (int level = 0; level < segment.depth(); ++level) {
    const int64_t first_node = segment.first_node() + (1 << level);
    const int size = rows >> level;
    for (int node = warp(); node < 1 << level; node += rows / 32)
      tree.find_direction(node, size, side.tokens.directions + (first_node + node) * (Dim / 2));
    __syncthreads();
    const int node = thread / size;
    const int own = tree.order[thread];
    const float projection = tree.projections[thread] = tree.project(own, tree.directions[node]);
    // In the order of the floats, and all different.
    const uint32_t bits = __float_as_uint(projection);
    const uint32_t rank = tree.ranks[thread] =
        ((bits >> 31 != 0 ? ~bits : bits | 1U << 31) & ~(kTreeRows - 1U)) | thread;
    __syncthreads();
    if (pass == 0 && level == 0) {
      const bool flat = tree.is_flat(side.tokens.given.dim);
      if (thread == 0) side.tokens.flat[side.head.index] = flat ? 1 : 0;
      if (flat) return;
    }
    int below = 0;
#pragma unroll 4
    for (int other = 0; other < size; other += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(tree.ranks + node * size + other);
      below += (four.x < rank) + (four.y < rank) + (four.z < rank) + (four.w < rank);
    }
    tree.order[node * size + below] = own;
    if (below == size / 2) side.tokens.thresholds[first_node + node] = projection;
    __syncthreads();
  }
}

// A thread for each token. The tensor cores try it on all nodes.
template <class T, int Dim>
__global__ void __launch_bounds__(kSparseBlock)
    find_leaves(const __grid_constant__ SparseParams p, int pass) {
  __shared__ int tallies[kTreeLeaves];
  __shared__ float thresholds[kTreeLeaves];
  __shared__ uint4 directions[kTreeLeaves][Dim / 8 + 4];
  const Side side = Side::of(p);
  const auto block = static_cast<int>(blockIdx.x);
  const Segment segment = Segment::holding(side, pass, block);
  if (warp() == 0) tallies[lane()] = 0;
  ptx::follow_previous_grid();
  if (block >= side.tokens.blocks || side.is_flat()) return;

  const auto held = [&](int node) {
    return segment.first_node() + min(max(node, 1), (1 << segment.depth()) - 1);
  };
  for (auto at = static_cast<int>(threadIdx.x); at < max(8, 1 << segment.depth()) * Dim / 8;
       at += kSparseBlock) {
    const int node = at / (Dim / 8);
    const int chunk = at % (Dim / 8);
    ptx::copy_16_async(ptx::shared_address(directions[node] + chunk),
                       side.tokens.directions + held(node) * (Dim / 2) + 4 * chunk, 16);
  }
  if (warp() == 0)
    ptx::copy_4_async(ptx::shared_address(thresholds + lane()), side.tokens.thresholds + held(lane()), 4);
  const int first = block * kSparseBlock + 32 * warp() + quad();
  const auto rows_from = [&](int place) {
    return WarpRows<T, Dim>(side.tokens.given, side.head,
                            [&](int row) { return segment.token(place + 8 * row); });
  };
  const WarpRows<T, Dim> rows[2] = {rows_from(first), rows_from(first + 16)};
  await_copies();
  uint32_t above[4] = {};  // for each of the quad's tokens, the nodes at which it goes to the upper half
#pragma unroll 1
  for (int nodes = 0; nodes < 1 << segment.depth(); nodes += 8) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float products[4];
      rows[half].multiply(products, [&](int channel) { return directions[nodes + quad()][channel / 8]; });
#pragma unroll
      for (int i = 0; i < 4; ++i)
        above[2 * half + i / 2] |= uint32_t{products[i] >= thresholds[nodes + 2 * member() + i % 2]}
                                   << (nodes + 2 * member() + i % 2);
    }
  }
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    above[i] |= __shfl_xor_sync(~0U, above[i], 1);
    above[i] |= __shfl_xor_sync(~0U, above[i], 2);
    own |= above[i] & (i == member() ? ~0U : 0);
  }
  uint32_t node = 1;
  for (int level = 0; level < segment.depth(); ++level) node = 2 * node + (own >> node & 1);
  const uint32_t leaf = node - (1U << segment.depth());
  if (const int place = first + 8 * member(); place < side.tokens.count) {
    side.tokens.leaves[side.start() + place] = leaf;
    atomicAdd(tallies + leaf, 1);
  }
  __syncthreads();
  if (warp() == 0)
    side.tokens.tallies[(int64_t{side.head.index} * side.tokens.blocks + block) * kTreeLeaves + lane()] =
        tallies[lane()];
}

// A thread for each token. Those of one leaf keep their order.
__global__ void __launch_bounds__(kSparseBlock)
    sort_by_leaves(const __grid_constant__ SparseParams p, int pass) {
  constexpr int kWarps = kSparseBlock / 32;
  __shared__ int all[kWarps][kTreeLeaves], before[kWarps][kTreeLeaves], own[kWarps][kTreeLeaves];
  const Side side = Side::of(p);
  const auto block = static_cast<int>(blockIdx.x);
  const Segment segment = Segment::holding(side, pass, block);
  ptx::follow_previous_grid();
  if (block >= side.tokens.blocks || side.is_flat()) return;

  const int place = block * kSparseBlock + static_cast<int>(threadIdx.x);
  const int token = segment.token(place);
  const int leaf = token < 0 ? -1 : side.tokens.leaves[side.start() + place];
  const int* tallies =
      side.tokens.tallies + int64_t{side.head.index} * side.tokens.blocks * kTreeLeaves + lane();
  int2 sums{};
#pragma unroll 8
  for (int other = segment.first_block() + warp(); other < segment.end_block(); other += kWarps) {
    const int tally = tallies[other * kTreeLeaves];
    sums = {sums.x + tally, sums.y + (other < block ? tally : 0)};
  }
  all[warp()][lane()] = sums.x;
  before[warp()][lane()] = sums.y;
  own[warp()][lane()] = 0;
  const uint32_t alike = __match_any_sync(~0U, leaf);
  __syncwarp();
  if (leaf >= 0) own[warp()][leaf] = __popc(alike);
  __syncthreads();

  // Lane l finds where the warp's tokens of leaf l start.
  sums = {};
#pragma unroll
  for (int other = 0; other < kWarps; ++other)
    sums = {sums.x + all[other][lane()],
            sums.y + before[other][lane()] + (other < warp() ? own[other][lane()] : 0)};
  int through = sums.x;
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) {
    const int earlier = __shfl_up_sync(~0U, through, reach);
    if (lane() >= reach) through += earlier;
  }
  const int start = __shfl_sync(~0U, through - sums.x + sums.y, leaf);
  if (leaf >= 0)
    side.tokens.orders[pass][side.start() + segment.first_block() * kSparseBlock + start +
                             __popc(alike & (1U << lane()) - 1)] = token;
}

}  // namespace

void Sparse::find_order(const Queue& queue) const {
  const SparseParams& p = params_;
  const dim3 blocks = grid_of_sides(p);
  with_types([&]<class T, int Dim>() {
    for (const int pass : {0, 1}) {
      const int rows = kTreeRows >> pass;
      queue.launch(grow_trees<T, Dim>,
                   {.grid = dim3(pass == 0 ? 1 : std::max(p.queries.segments(), p.keys.segments()), blocks.y),
                    .block = static_cast<unsigned>(rows),
                    .shared_bytes = sizeof(Tree<T, Dim>) + (rows - 1) * sizeof(Tree<T, Dim>::rows),
                    .overlap = true},
                   p, pass);
      queue.launch(find_leaves<T, Dim>, {.grid = blocks, .block = kSparseBlock, .overlap = true}, p, pass);
      queue.launch(sort_by_leaves, {.grid = blocks, .block = kSparseBlock, .overlap = true}, p, pass);
    }
  });
}

}  // namespace nb::gpu::sm90
