// The host's view of the Hopper product: its parameters, its shared memory and its entry points.
#pragma once

#include <cuda.h>

#include "backends/cuda/linear/groups.hpp"
#include "backends/cuda/sm90/linear/codes.hpp"
#include "backends/cuda/sm90/linear/schedule.hpp"

namespace nb::gpu::linear {

constexpr int kConsumerWarps = 8;
constexpr int kGemmThreads = 32 * (4 + kConsumerWarps);
constexpr int kWarpRows = 16;

// Shared memory holds the barriers and the epilogue's terms, two store buffers per consumer warp, and
// as many stages as fit.
constexpr int kHeaderBytes = 3072;
constexpr int kStoreBytes = kWarpRows * 128;
constexpr int kFirstStage = kHeaderBytes + 2 * kConsumerWarps * kStoreBytes;
constexpr int kMaxStages = 8;

// A low-rank branch is a few more steps through the ring, of 16-bit floats.
struct BranchParams {
  CUtensorMap low_map;
  CUtensorMap up_maps[2];  // like the weight's
  int steps = 0;
  int bytes = 0;  // of a row
  DType dtype = DType::bf16;
};
// More would let a team wait for a stage that is a lap away.
constexpr int kMostBranchSteps = 4;

struct GemmParams {
  CUtensorMap input_map;
  CUtensorMap weight_maps[2];  // one per region, or the weight's and the up weight's
  CUtensorMap output_map;
  Schedule schedule;
  Groups groups;
  int teams = 1;  // 1: both consumer warpgroups share each tile; 2: they take tiles in turn
  bool gated = false;
  int store_steps = 0;          // from one held chunk's store to the next; under 1 if none may be held
  int input_rows = 0;           // that are copied into a stage
  int input_step = kStepBytes;  // bytes of each
  int stages = 0;
  int stage_bytes = 0;
  Output output;
  Partials partials;
  const void* input_scales = nullptr;  // a word per step, where the kernel takes such
  const float* weight_scales = nullptr;
  const float* up_scales = nullptr;
  int weight_rows = 0;
  BranchParams branch;
};

using GemmKernel = void (*)(GemmParams);

// The kernels for one kind of sum.
struct Gemms {
  GemmKernel usual = nullptr;
  GemmKernel broad = nullptr;  // for tiles of kBroadWidth
};

extern const Gemms kFastFp8Gemms;
extern const Gemms kPreciseFp8Gemms;
extern const Gemms kBlockScaledGemms;
extern const Gemms kInt8Gemms;
extern const Gemms kInt8BranchGemms;
extern const Gemms kMxfp4InputGemms;
extern const Gemms kMxfp8InputGemms;
extern const Gemms kBf16Gemms;
extern const Gemms kF16Gemms;

}  // namespace nb::gpu::linear
