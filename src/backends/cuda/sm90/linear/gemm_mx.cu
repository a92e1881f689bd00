// The product's kernels that fold an MX input in their registers. Each tile of a row of tiles folds it again,
// so only broad ones gain.
#include "backends/cuda/ptx/global.cuh"
#include "backends/cuda/sm90/linear/folders.cuh"
#include "backends/cuda/sm90/linear/gemm.cuh"

namespace nb::gpu::linear {
namespace {

// Folds half a step while the other half is in flight.
template <CodeType Code>
class FoldingFeed {
  static constexpr bool kNibbles = Code == CodeType::e2m1;
  static constexpr int kRowBytes = kStepBytes * code_bits(Code) / 8;

 public:
  static constexpr ptx::Mma kKind = kNibbles ? ptx::Mma::e5m2_e4m3 : ptx::Mma::e4m3;

  __device__ FoldingFeed(const Reader& reader, int turn)
      : offset_(
            tile::swizzled<kRowBytes>(reader.warp * kWarpRows + fresh_lane() % 16, fresh_lane() / 16 * 16)) {
    const GemmParams& params = reader.block.params;
    const Tile tile = reader.block.tile(turn);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int64_t row = min(tile.row + reader.thread_row() + 8 * index, params.output.rows - 1);
      drops_[index] =
          static_cast<const uint32_t*>(params.input_scales) + row * params.schedule.steps + tile.first_step;
    }
    steps_left_ = tile.steps;
    fetch();
  }

  template <class Multiply>
  __device__ void issue(Reader& reader, bool add, Multiply multiply) {
    const uint32_t address = ptx::shared_address(reader.block.input(reader.at)) + offset_;
    const ptx::Descriptor weight = reader.weight();
    const uint2 drops = ahead_;
    fetch();
    reader.wait();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[8];
      fold(words, address, drops, half);
      ptx::pin(words);
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const uint32_t* four = words + 4 * block;
        multiply(uint4{four[0], four[1], four[2], four[3]}, weight + (2 * half + block) * kWgmmaBytes,
                 add || half + block > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (add && half == 0) reader.release(previous);
    }
    previous = reader.at;
    reader.block.advance(reader.at);
  }

  Cursor previous;

 private:
  __device__ void fetch() {
    if (steps_left_-- > 0) ahead_ = {ptx::load_cached(drops_[0]++), ptx::load_cached(drops_[1]++)};
  }

  // Two blocks of the thread's two rows, whose bytes are in `drops`.
  __device__ static void fold(uint32_t (&to)[8], uint32_t address, uint2 drops, int half) {
    uint4 codes;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int block = 2 * half + index;
      uint32_t* words = to + 4 * index;
      if constexpr (kNibbles) {
        if (index == 0) codes = ptx::load_matrices(address ^ 32 * half);
        const uint2 upper = Fp4Survey::apply(index == 0 ? codes.x : codes.z, drops.x, block);
        const uint2 lower = Fp4Survey::apply(index == 0 ? codes.y : codes.w, drops.y, block);
        words[0] = upper.x;
        words[1] = lower.x;
        words[2] = upper.y;
        words[3] = lower.y;
      } else {
        codes = ptx::load_matrices(address ^ 32 * block);
        words[0] = Fp8Survey::apply(codes.x, drops.x, block);
        words[1] = Fp8Survey::apply(codes.y, drops.y, block);
        words[2] = Fp8Survey::apply(codes.z, drops.x, block);
        words[3] = Fp8Survey::apply(codes.w, drops.y, block);
      }
    }
  }

  uint32_t offset_;           // for ldmatrix, in a stage
  const uint32_t* drops_[2];  // the survey's, for the thread's two rows
  int steps_left_;
  uint2 ahead_{};
};

}  // namespace

const Gemms kMxfp4InputGemms{.broad = gemm<BroadLoop<FoldingFeed<CodeType::e2m1>>>};
const Gemms kMxfp8InputGemms{.broad = gemm<BroadLoop<FoldingFeed<CodeType::e4m3>>>};

}  // namespace nb::gpu::linear
