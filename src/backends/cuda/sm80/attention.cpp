// The attention kernels for any card: which tiles suit a problem, and the passes that make up a call.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/sm80/attention_params.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "core/error.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int kMaxDecodeRows = 64;
constexpr int kStaticSharedBytes = 4 * 1024 + 384;
constexpr double kBlockSeconds = 3e-6;     // before a block's first tile and after its last
constexpr double kStreamSeconds = 1.5e-6;  // the same for the streaming kernel
constexpr double kSplitSeconds = 0.03e-6;  // for each of its splits to be joined
// A call that appends is a decoding step, whose next product gains so much by starting early.
constexpr double kEarlySeconds = 3e-6;
// So few keys are done sooner than a second launch.
constexpr int kUnsplitKeys = 512;
constexpr int kFewKeysSplits = 4;  // of as many keys, where a cluster needs no such launch
constexpr int kMostStreams = 64;   // splits of one head

struct Tiling {
  AttentionShape shape;
  int rows;
  int stages;
  int fill;       // keys are split until each SM has about this many blocks
  int warps = 0;  // of the streaming kernel, which has no fill
  bool appends = false;

  std::string name() const {
    return warps > 0 ? text("stream_warps{}_ahead{}", warps, stages)
                     : text("{}x{}_stages{}_fill{}", rows, shape.tile_keys(), stages, fill);
  }
  int threads() const { return warps > 0 ? 32 * warps : shape.threads(rows); }
  int shared_bytes(int clustered = 0) const {
    return warps > 0 ? (warps + clustered) * rows * Streaming::sum_pitch(shape.dim) * 4
                     : shape.shared_bytes(rows, stages);
  }

  // How many of the streaming kernel's blocks an SM holds.
  int together() const { return Streaming::most_warps(shape.dim) / warps; }

  static bool leaves_room(int64_t blocks, const Device& device) {
    return 4 * blocks <= 3 * device.processors;
  }

  // Whether the streaming kernel's splits are clusters. Only pairs can fill the card.
  static bool clusters(int64_t blocks, int splits, const Device& device) {
    return device.architecture == 90 && splits > 1 && splits <= Streaming::kMostClustered &&
           (splits == 2 || leaves_room(blocks * splits, device));
  }

  // A few small blocks leave most of the memory's time, and room on every SM, to the products around them.
  bool shares_sms(int64_t blocks, int splits, const Device& device) const {
    return warps == Streaming::kLeastWarps && clusters(blocks, splits, device) &&
           leaves_room(blocks * splits, device);
  }

  // Of the streaming kernel's blocks, each with a share of `keys`. The last wave may be too small for the
  // memory's full rate.
  double stream_seconds(int64_t blocks, int splits, double keys, const Device& device) const {
    const Rates rates = rates_of(device);
    const int64_t places = int64_t{together()} * device.processors;
    const bool shares = shares_sms(blocks, splits, device);
    const double bytes = keys / splits * (shape.key_bytes() + shape.value_bytes());
    const auto wave = [&](int64_t count) {
      // A small block that has an SM to itself runs faster, but asks for too little to keep the memory busy.
      const bool lone = together() > 1 && count <= device.processors && !shape.e4m3;
      double slowness = (lone ? 1 : together()) * (shape.e4m3 ? 1.47 : 1.4);
      // Beside a product an SM has little L1 for its loads. Past half of the card, some get two blocks.
      if (shares) slowness = std::max(slowness, 2 * count <= device.processors ? 1.7 : 3.4);
      const double read =
          std::max(static_cast<double>(count) / (rates.memory * (lone ? 0.92 : 1)), slowness / rates.cache);
      return count == 0 ? 0 : kStreamSeconds + bytes * read;
    };
    const int64_t waves = blocks * splits / places;
    const bool merges = splits > 1 && !clusters(blocks, splits, device);
    return (merges ? 2.5 : 1) * rates.launch - (appends && shares ? kEarlySeconds : 0) +
           splits * kSplitSeconds + static_cast<double>(waves) * wave(places) +
           wave(blocks * splits % places);
  }

  // The splits' results must stay small beside the keys.
  int splits(int64_t heads, int64_t head_rows, int64_t keys, const Visibility& visibility,
             const Device& device) const {
    const int64_t blocks = heads * ceil_div(head_rows, rows);
    // The streaming kernel divides only the keys that its query sees.
    if (warps > 0 && visibility.left != Visibility::kOpen && visibility.align == CausalAlign::bottom_right)
      keys = std::min(keys - 1, visibility.left) + 1;
    if (keys <= kUnsplitKeys) return shares_sms(blocks, kFewKeysSplits, device) ? kFewKeysSplits : 1;
    if (warps > 0) {
      const int64_t rounds = ceil_div(keys, warps * Streaming::kTileKeys);
      return std::ranges::min(
          std::views::iota(1, static_cast<int>(std::min<int64_t>(rounds, kMostStreams)) + 1), {},
          [&](int count) { return stream_seconds(blocks, count, static_cast<double>(keys), device); });
    }
    const int64_t most = ceil_div(keys, std::max<int64_t>(kLeastSplit, 4 * head_rows));
    return static_cast<int>(
        std::max<int64_t>(std::min(fill * device.processors / std::max<int64_t>(blocks, 1), most), 1));
  }

  // For blocks that all take as long. A last wave that leaves most of the card idle takes as long as a full
  // one, so the heads in it split their keys.
  SplitResults split_last_wave(int64_t heads, int64_t head_rows, int64_t keys, const Device& device) const {
    constexpr double kBlockKeys = 256;     // what a block's start and end, and its part of the merge, cost
    constexpr double kLeastSaving = 0.03;  // of the whole call
    constexpr int kMostSplits = 4;
    const int64_t together =
        std::min<int64_t>(device.shared_memory / (shared_bytes() + kStaticSharedBytes), fill);
    const int64_t places = together * device.processors;
    const int64_t tiles = ceil_div(head_rows, rows);
    const int64_t last = heads * tiles % places;
    const int64_t split_heads = ceil_div(last, tiles);
    const int64_t full_waves = heads * tiles / places;
    SplitResults best;
    double least = 1 - kLeastSaving * static_cast<double>(full_waves + 1);
    // The splits' results stay smaller than the output.
    for (int count = 2; last > 0 && count <= kMostSplits && 2 * count * split_heads <= heads; ++count) {
      const double waves = static_cast<double>(ceil_div(last * count, places)) *
                           (1.0 / count + kBlockKeys / static_cast<double>(keys));
      if (waves >= least) continue;
      least = waves;
      best = {.splits = count,
              .whole_heads = static_cast<int>(heads - split_heads),
              .whole_rows = static_cast<int>((heads - split_heads) * head_rows)};
    }
    return best;
  }
};

struct Candidate {
  Tiling tiling;
  double seconds;
};

// See attention_params.hpp.
int64_t groups(const AttentionProblem& problem) {
  return problem.query_block > 0 ? problem.heads : problem.kv_heads;
}

int64_t rows_per_head(const AttentionProblem& problem) {
  return problem.queries * (problem.heads / std::max<int64_t>(groups(problem), 1));
}

double estimate(const Tiling& tiling, const AttentionProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const AttentionShape shape = tiling.shape;
  const int64_t heads = problem.batch * groups(problem);
  const int splits = tiling.splits(heads, rows_per_head(problem), problem.keys, problem.visibility, device);
  if (tiling.warps > 0) {
    return tiling.stream_seconds(heads * ceil_div(rows_per_head(problem), tiling.rows), splits,
                                 seen_keys(problem), device);
  }
  const auto blocks = static_cast<double>(heads * ceil_div(rows_per_head(problem), tiling.rows) * splits);
  const double load = std::ceil(blocks / device.processors);
  const double keys = seen_keys(problem) / splits + shape.tile_keys();
  const double key_bytes = static_cast<double>((shape.e4m3 ? 1 : 2) * (problem.dim + problem.value_dim));
  const double efficiency = (shape.warp_rows() == 16 ? 0.3 : 0.46) * (shape.int8 ? 1.15 : 1) *
                            (load < 2 && !shape.decode ? 0.7 : 1);
  const double per_key =
      std::max(4.0 * tiling.rows * shape.dim / (efficiency * rates.half_products), key_bytes / rates.cache);
  // Finding pages and widening codes keep a warp from its loads, unless the SM has other blocks.
  const double stalls = problem.page == 0 ? 1 : (shape.e4m3 ? 1.1 + 1.3 / load : 1.05 + 0.22 / load);
  const double read = stalls * static_cast<double>(heads) * seen_keys(problem) * key_bytes / rates.memory;
  const int launches = 1 + (splits > 1 ? 1 : 0) + (problem.mask ? 1 : 0) +
                       (problem.packed || problem.query_block > 0 ? 1 : 0) + (shape.int8 ? 2 : 0);
  const double quantizing =
      shape.int8 ? 3.0 * static_cast<double>(heads * (rows_per_head(problem) + problem.keys) * problem.dim) /
                       (0.6 * rates.memory)
                 : 0;
  return launches * rates.launch + quantizing + kBlockSeconds * (1 + load) / 2 +
         std::max(load * keys * per_key, read);
}

bool may_stream(const AttentionProblem& problem) {
  const bool has_kernel =
      problem.dim == 128 || ((problem.dim == 64 || problem.dim == 256) && !problem.e4m3_cache);
  return problem.page > 0 && problem.queries == 1 && !problem.packed && !problem.mask &&
         problem.query_block == 0 && problem.recipe == Recipe::exact && problem.alignment == 16 &&
         !problem.unaligned_tokens && has_kernel && problem.value_dim == problem.dim &&
         rows_per_head(problem) <= 2 * Streaming::kMostRows;
}

std::vector<Candidate> candidates(const AttentionProblem& problem, const Device& device) {
  const int64_t width = std::max(problem.dim, problem.value_dim);
  const int dim = width <= 64 ? 64 : (width <= 128 ? 128 : 256);
  const bool int8 = problem.recipe == Recipe::int8;
  std::vector<Candidate> found;
  const auto add = [&](const Tiling& tiling) {
    if (problem.appends && tiling.warps == 0) return;
    if (tiling.shared_bytes() + (tiling.warps > 0 ? Streaming::kStaticBytes : kStaticSharedBytes) <=
        device.shared_memory)
      found.push_back({tiling, estimate(tiling, problem, device)});
  };
  if (may_stream(problem)) {
    const auto rows = static_cast<int>(std::clamp<int64_t>(rows_per_head(problem), 1, Streaming::kMostRows));
    for (const int warps : {Streaming::most_warps(dim), Streaming::kLeastWarps}) {
      for (const int ahead : {0, 2}) {
        if (ahead == 0 || problem.e4m3_cache)
          add({{dim, false, true, problem.e4m3_cache}, rows, ahead, 0, warps, problem.appends});
      }
    }
  }
  const AttentionShape shape{dim, int8, false};
  const int many = 4 * shape.warp_rows();
  const bool takes_many = !problem.e4m3_cache && problem.query_block % many == 0;
  if (!int8 && (rows_per_head(problem) <= kMaxDecodeRows || !takes_many)) {
    const int rows = rows_per_head(problem) <= 16 || problem.query_block % 32 != 0 ? 16 : 32;
    // Among equal estimates the first wins. One block per SM, two tiles ahead, keeps the memory busy.
    for (const int fill : {1, 2, 3}) {
      for (const int stages : {3, 4, 2}) {
        if (problem.e4m3_cache ? fill > 1 || stages == 4 : fill < 3)
          add({{dim, false, true, problem.e4m3_cache}, rows, stages, fill});
      }
    }
  }
  if (takes_many) add({shape, many, kManyRowsStages, 2});
  std::ranges::stable_sort(found, {}, &Candidate::seconds);
  return found;
}

// The least `Launch::shared_percent` with which an SM holds so many blocks.
int shared_percent(const Device& device, int blocks, size_t bytes) {
  const int needed = blocks * (static_cast<int>(bytes) + kBlockReserve);
  return std::min(ceil_div(100 * needed, rates_of(device).shared_per_processor), 100);
}

class AttentionPlan final : public DevicePlan<Attention> {
 public:
  AttentionPlan(const Device& device, const Tiling& tiling) : DevicePlan(device), tiling_(tiling) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    prepare(args, workspace, nullptr);
    return workspace.used();
  }

 private:
  bool is_clustered(const AttentionParams& p) const {
    return tiling_.warps > 0 &&
           Tiling::clusters(int64_t{p.batch} * p.kv_heads * p.row_tiles, p.split.splits, device());
  }

  // Divides the workspace and, given a queue, starts the passes that come before the main kernel.
  AttentionParams prepare(const AttentionArgs& args, Workspace& workspace, const Queue* queue) const {
    const auto size = [](const TensorView& view, int axis) { return static_cast<int>(view.sizes[axis]); };
    const auto reach = [](int64_t side) {
      constexpr int64_t kEverywhere = int64_t{4} * kMaxTokens;
      return side == Visibility::kOpen ? kEverywhere : std::min(side, kEverywhere);
    };
    const Visibility& visibility = args.visibility;
    const int kv_heads = size(args.block_mask ? args.query : args.key, 1);
    AttentionParams p{.query = HeadTensor::of(args.query),
                      .key = HeadTensor::of(args.key),
                      .value = HeadTensor::of(args.value),
                      .out = HeadTensor::of(args.out),
                      .lse = args.lse ? args.lse->data<float>() : nullptr,
                      .kv_lengths = args.kv_lengths ? args.kv_lengths->data<int32_t>() : nullptr,
                      .sinks = args.sinks ? args.sinks->data<float>() : nullptr,
                      .pages = PageTable::of(args),
                      .blocks = lay_out_block_bits(args, tiling_.shape.tile_keys(), workspace),
                      .dtype = args.query.dtype,
                      .batch = size(args.query, 0),
                      .kv_heads = kv_heads,
                      .group = size(args.query, 1) / kv_heads,
                      .sharing = kv_heads / size(args.key, 1),
                      .queries = size(args.query, 2),
                      .keys = static_cast<int>(args.key_room()),
                      .key_bytes = 2 * size(args.key, 3),
                      .value_dim = size(args.value, 3),
                      .scale = args.scale,
                      .softcap = args.softcap,
                      .left = reach(visibility.left),
                      .right = visibility.causal ? 0 : reach(visibility.right),
                      .bottom_right = visibility.align == CausalAlign::bottom_right,
                      .tile_rows = tiling_.rows,
                      .stages = tiling_.stages};
    p.row_tiles = ceil_div(p.queries * p.group, p.tile_rows);
    int64_t queries = p.queries;  // of a text
    if (args.packed_queries) {
      p.texts = TextTable::lay_out(args, p.group, p.tile_rows, workspace);
      p.row_tiles = p.texts.most_tiles;
      if (queue != nullptr) p.texts.fill(args, *queue);
      queries =
          std::clamp(args.packed_queries->longest, queries / std::max<int64_t>(args.batch(), 1), queries);
    }
    if (args.block_mask && queue != nullptr)
      fill_block_bits(args, tiling_.shape.tile_keys(), p.blocks, *queue);
    if (const auto& paging = args.paging) {
      if (paging->key_scales) p.key_scales = HeadTensor::of(*paging->key_scales);
      if (paging->value_scales) p.value_scales = HeadTensor::of(*paging->value_scales);
    }
    const int64_t keys = args.packed_keys ? std::min<int64_t>(args.packed_keys->longest, p.keys) : p.keys;
    p.split.splits = tiling_.splits(args.batch() * p.kv_heads, queries * p.group, keys, visibility, device());
    const bool even =
        !tiling_.shape.decode && !visibility.by_position() && !args.packed_queries && !args.block_mask;
    if (p.split.splits == 1 && even && keys > kUnsplitKeys)
      p.split = tiling_.split_last_wave(args.batch() * p.kv_heads, queries * p.group, keys, device());
    if (p.split.splits > 1 && !is_clustered(p)) {
      const int64_t rows = p.split.splits * (p.all_rows() - p.split.whole_rows);
      p.split.pitch = round_up(p.value_dim, 4);
      p.split.masses = workspace.take(rows * int64_t{sizeof(Mass)}).as<Mass>();
      p.split.rows = workspace.take(rows * p.split.pitch * 4).as<float>();
    }
    if (args.mask) p.mask = summarize_mask(*args.mask, workspace, queue);
    if (tiling_.shape.int8) quantize_queries_and_keys(p, tiling_.shape.dim, workspace, queue);
    return p;
  }

  void run(const AttentionArgs& args, const Queue& queue, Memory base) const override {
    Workspace workspace(base);
    const AttentionParams p = prepare(args, workspace, &queue);
    const InFlight earlier(queue);
    const Release release = tiling_.warps > 0 ? stream(args, p, queue, earlier) : loop(p, queue);
    const auto if_appending = [&](const auto& tensor) {
      return args.new_tokens ? Bytes::of(tensor) : Bytes{};
    };
    const Paging paging = args.paging.value_or(Paging{});
    earlier.note(release, {Bytes::of(args.out),
                           Bytes::of(args.lse),
                           {base.as(), workspace.used()},
                           if_appending(args.key),
                           if_appending(args.value),
                           if_appending(paging.key_scales),
                           if_appending(paging.value_scales)});
  }

  Launch launch_of(dim3 grid) const {
    return {.grid = grid,
            .block = static_cast<unsigned>(tiling_.threads()),
            .shared_bytes = static_cast<size_t>(tiling_.shared_bytes()),
            .overlap = true};
  }

  // These two launch the main kernel, and any merge.
  Release loop(const AttentionParams& p, const Queue& queue) const {
    const int whole = p.split.whole_heads * p.row_tiles;
    const int blocks = whole + (p.batch * p.kv_heads * p.row_tiles - whole) * p.split.splits;
    queue.launch(attention_function(p.dtype, tiling_.shape), launch_of(blocks), p);
    if (p.split.splits > 1) merge_splits(p, queue);
    return Release::after_waiting;
  }

  Release stream(const AttentionArgs& args, const AttentionParams& p, const Queue& queue,
                 const InFlight& earlier) const {
    StepParams step{.rows = {StepRows::of(args.query, args.query_rotation)}};
    if (args.new_tokens) {
      step.rows[1] = StepRows::of(args.new_tokens->key, args.key_rotation);
      step.rows[2] = StepRows::of(args.new_tokens->value, {});
      step.appends = true;
      step.slots = Slots(append_of(args));
    }
    const auto spared = [&](const std::optional<TensorView>& tensor) {
      return !tensor || earlier.spares(*tensor);
    };
    step.pages_are_settled = spared(args.paging->table) && spared(args.kv_lengths);
    step.caches_are_settled = step.pages_are_settled && spared(args.key) && spared(args.value) &&
                              spared(args.paging->key_scales) && spared(args.paging->value_scales);
    const int splits = p.split.splits;
    const int blocks = p.batch * p.kv_heads * p.row_tiles;
    Launch launch = launch_of(dim3(blocks, splits));
    step.clustered = is_clustered(p);
    step.releases_early = step.caches_are_settled && tiling_.shares_sms(blocks, splits, device());
    if (step.clustered) {
      launch.cluster = dim3(1, splits);
      launch.shared_bytes = tiling_.shared_bytes(splits);
    }
    // Loads wait in L1, so its size limits how fast an SM reads.
    launch.shared_percent =
        step.releases_early
            ? cudaSharedmemCarveoutMaxShared
            : shared_percent(device(), tiling_.together(), launch.shared_bytes + Streaming::kStaticBytes);
    queue.launch(streaming_function(p.dtype, tiling_.shape), launch, p, step);
    if (splits > 1 && !step.clustered) merge_splits(p, queue);
    return step.releases_early ? Release::at_once : Release::after_waiting;
  }

  Tiling tiling_;
};

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  const int max_dim = problem.recipe == Recipe::exact ? 256 : 128;
  if (!runs_on(device)) return kTooOld;
  if (problem.dtype == DType::f32) return "takes bf16 and f16";
  if (std::max(problem.dim, problem.value_dim) > max_dim) return text("takes head sizes up to {}", max_dim);
  if (problem.appends && !may_stream(problem))
    return "appends only one aligned token, with a head size of 64, 128 or 256 and up to 16 heads to a KV "
           "head";
  for (const RotationKind& rotation : {problem.query_rotation, problem.key_rotation}) {
    if (!rotation.empty() && (!problem.appends || rotation.across_heads))
      return "rotates only while it appends, and with no norm across heads";
  }
  const double rows = static_cast<double>(problem.batch) * static_cast<double>(problem.heads) *
                      static_cast<double>(problem.queries);
  if (problem.query_block % 16 != 0 || problem.key_block % 64 != 0)
    return "takes a block mask whose blocks have multiples of 16 queries and of 64 keys";
  if ((!problem.packed && rows > kMaxTokens) || problem.keys > kMaxTokens)
    return text("takes up to {} keys, and as many queries in all", kMaxTokens);
  return {};
}

std::vector<Config> configs(const AttentionProblem& problem, const Device& device) {
  std::vector<Config> configs;
  for (const auto& [tiling, seconds] : candidates(problem, device)) {
    configs.push_back({tiling.name(), seconds, {tiling.rows, tiling.shape.tile_keys(), 1}});
  }
  return configs;
}

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& problem, const Device& device,
                                      std::string_view config) {
  for (const Candidate& candidate : candidates(problem, device)) {
    if (candidate.tiling.name() == config) return std::make_unique<AttentionPlan>(device, candidate.tiling);
  }
  fail(NB_INVALID_VALUE, "attention: the mma.sync kernel has no configuration {} for this problem", config);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Attention> sm80_attention_exact{
    "sm80_attention_exact",
    sm80::refuses,
    sm80::configs,
    sm80::plan,
    {kShapedScores | Options{Option::exact_recipe, Option::packed, Option::paged, Option::e4m3_cache,
                             Option::new_tokens, Option::query_rotation, Option::key_rotation,
                             Option::block_mask, Option::sparse}}};
extern const Kernel<Attention> sm80_attention_int8{
    "sm80_attention_int8",
    sm80::refuses,
    sm80::configs,
    sm80::plan,
    {kPlainScores | Options{Option::int8_recipe, Option::mask, Option::sinks, Option::sparse}}};

}  // namespace nb::gpu
