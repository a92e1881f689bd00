#include "backends/cpu/attention_sparse.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/cpu/attention_grouping.hpp"

namespace nb::cpu {
namespace {

constexpr int kMostLanes = 2 * kWidestVector;
constexpr int kRows = Grouping::kRows;
constexpr float kLeastWeight = 0x1p-40F;  // whose square is a normal number
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
T* take(Workspace& workspace, int64_t count) {
  return workspace.take(count * int64_t{sizeof(T)}).template as<T>();
}

FloatRows take_rows(Workspace& workspace, int64_t rows, int64_t dim) {
  const int64_t pitch = round_up(dim, kWidestVector);
  return {take<float>(workspace, rows * pitch), pitch};
}

// With room for the wide steps, which take an even number.
int64_t most_pools(const AttentionArgs& args) { return round_up(ceil_div(args.key.sizes[2], kPool), 2); }

std::array<Ranked, kRows> some_of(int64_t tokens) {
  std::array<Ranked, kRows> some{};
  for (int row = 0; row < kRows; ++row) some[row].token = scattered(row, tokens);
  return some;
}

// The mean of each channel's square.
Channels squares(FloatRows rows, int count, int64_t dim) {
  Channels sums{};
  for (int row = 0; row < count; ++row) {
    for (int64_t i = 0; i < dim; ++i) sums[i] += rows[row][i] * rows[row][i];
  }
  for (int64_t i = 0; i < dim; ++i) sums[i] /= static_cast<float>(count);
  return sums;
}

// Never a subnormal number, which is slow.
float relative_weight(float score) { return score < -60 ? 0 : std::exp(score); }

float weighted_square(const float* row, const Channels& weights, int64_t dim) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < dim; ++i) sum += row[i] * row[i] * weights[i];
  return sum;
}

float dot(const Channels& first, const Channels& second, int64_t dim) {
  return std::inner_product(first.begin(), first.begin() + dim, second.begin(), 0.0F);
}

}  // namespace

bool has_sparse_heads(const AttentionArgs& args) {
  return may_be_sparse(args, DeviceKind::cpu) &&
         std::max(args.key.sizes[3], args.value.sizes[3]) <= kMaxRecipeDim;
}

SparseScratch::SparseScratch(const AttentionArgs& args, int lanes, Workspace& workspace)
    : keys(take_rows(workspace, kRows, args.key.sizes[3])),
      values(take_rows(workspace, kPool, args.value.sizes[3])),
      queries(take<float>(workspace, keys.pitch * lanes)),
      scores(take<float>(workspace, std::max<int64_t>(most_pools(args), kPool) * lanes)),
      weights(take<float>(workspace, most_pools(args) * lanes)),
      out(take<float>(workspace, values.pitch * lanes)),
      squares(take<float>(workspace, most_pools(args))),
      sums(take<float>(workspace, int64_t{lanes} * SparseHead::kLevels * 2 * (args.value.sizes[3] + 1))),
      levels(take<uint8_t>(workspace, lanes * most_pools(args))) {}

SparseHead::SparseHead(const AttentionArgs& args, const AttentionRoutines& routines,
                       const RecipeOperands& operands, const Head& head, int64_t query_head,
                       Workspace& workspace)
    : args_(args),
      routines_(routines),
      operands_(operands),
      dim_(args.key.sizes[3]),
      value_dim_(args.value.sizes[3]),
      query_head_(query_head),
      head_(head),
      grouped_(head),
      queries_(take<Ranked>(workspace, args.query.sizes[2]), head.text.queries),
      keys_(take<Ranked>(workspace, args.key.sizes[2]), head.text.keys),
      pool_of_key_(take<int32_t>(workspace, args.key.sizes[2])),
      mean_keys_(take_rows(workspace, most_pools(args), dim_)),
      mean_values_(take_rows(workspace, most_pools(args), value_dim_)),
      pools_(take<Pool>(workspace, most_pools(args))) {
  const int64_t samples = std::clamp<int64_t>(round_up(args.query.sizes[2] / 64, kMostLanes), 128, 512);
  samples_ = {take<Sample>(workspace, samples), static_cast<size_t>(samples)};
  cut_ = take<int>(workspace, 1);
  grouped_.key_order = keys_.data();
}

bool SparseHead::is_long() const { return head_.text.keys >= least_sparse_tokens(DeviceKind::cpu); }

void SparseHead::read_queries(std::span<const Ranked> tokens, FloatRows to) const {
  const auto query = [&](size_t row) { return head_.row(args_.query, query_head_, tokens[row].token); };
  for (size_t row = 0; row < tokens.size(); ++row) operands_.prefetch(query(row), dim_);
  for (size_t row = 0; row < tokens.size(); ++row) operands_.read_query(head_, query(row), to[row]);
}

void SparseHead::read_keys(std::span<const Ranked> tokens, FloatRows to) const {
  Head listed = head_;
  listed.key_order = tokens.data();
  operands_.read_keys(listed, 0, std::ssize(tokens), to);
}

// Lanes past the tokens repeat the last.
void SparseHead::fill_lanes(std::span<const Ranked> tokens, const SparseScratch& scratch) const {
  const int lanes = routines_.wide.lanes;
  read_queries(tokens, scratch.keys);
  for (int lane = 0; lane < lanes; ++lane) {
    const float* row = scratch.keys[std::min<int64_t>(lane, std::ssize(tokens) - 1)];
    for (int64_t i = 0; i < dim_; ++i) scratch.queries[i * lanes + lane] = row[i];
  }
}

// Keys are alike if they give the same scores, so their channels count by the queries'. And the reverse.
Channels SparseHead::query_squares(const SparseScratch& scratch) const {
  read_queries(some_of(head_.text.queries), scratch.keys);
  return squares(scratch.keys, kRows, dim_);
}

Channels SparseHead::key_variances(const SparseScratch& scratch) const {
  read_keys(some_of(head_.text.keys), scratch.keys);
  centre(scratch.keys, kRows, dim_);
  return squares(scratch.keys, kRows, dim_);
}

void SparseHead::group_queries(const SparseScratch& scratch) const {
  if (!is_long()) return;
  const Channels weights = key_variances(scratch);
  Grouping(routines_.single, dim_, weights, std::bind_front(&SparseHead::read_queries, this), scratch.keys)
      .arrange(queries_, kSparseBlock);
  draw_samples(weights, scratch);
  find_reaches(scratch);
}

// Ranks each query by its size beside a typical one's, in the norm that is dual to a pool's radius.
void SparseHead::find_reaches(const SparseScratch& scratch) const {
  Channels weights = query_squares(scratch);
  for (int64_t i = 0; i < dim_; ++i) weights[i] = 1 / (weights[i] * dim_ + std::numeric_limits<float>::min());
  for (size_t first = 0; first < queries_.size(); first += kRows) {
    const auto some = queries_.subspan(first, std::min<size_t>(kRows, queries_.size() - first));
    read_queries(some, scratch.keys);
    for (size_t row = 0; row < some.size(); ++row)
      some[row].rank = std::sqrt(weighted_square(scratch.keys[row], weights, dim_));
  }
}

// A query that is far from its neighbours errs most, so half of the draws go by that distance.
void SparseHead::draw_samples(const Channels& weights, const SparseScratch& scratch) const {
  double total = 0;
  for (int64_t first = 0; first < std::ssize(queries_); first += kRows) {
    const int64_t start = std::min(first, std::ssize(queries_) - kRows);
    read_queries(queries_.subspan(start, kRows), scratch.keys);
    centre(scratch.keys, kRows, dim_);
    for (int64_t row = first - start; row < kRows; ++row) {
      const float distance = weighted_square(scratch.keys[row], weights, dim_);
      total += queries_[start + row].rank = std::isfinite(distance) ? distance : 0;
    }
  }
  const auto rows = static_cast<double>(queries_.size());
  const auto draws = static_cast<double>(samples_.size());
  const auto expected_draws = [&](int64_t place) {
    return draws / 2 * (1 / rows + (total > 0 ? queries_[place].rank / total : 1 / rows));
  };
  constexpr int kSteps = 1 << 20;
  int64_t place = 0;
  double reached = expected_draws(0);
  for (size_t draw = 0; draw < samples_.size(); ++draw) {
    const double point = static_cast<double>(draw) + static_cast<double>(scattered(draw, kSteps)) / kSteps;
    while (reached <= point && place + 1 < std::ssize(queries_)) reached += expected_draws(++place);
    samples_[draw] = {.place = place, .rows = static_cast<float>(1 / expected_draws(place))};
  }
}

void SparseHead::group_keys(const SparseScratch& scratch) const {
  if (!is_long()) return;
  const Channels weights = query_squares(scratch);
  Grouping(routines_.single, dim_, weights, std::bind_front(&SparseHead::read_keys, this), scratch.keys)
      .arrange(keys_, kPool);
  for (int32_t place = 0; place < std::ssize(keys_); ++place)
    pool_of_key_[keys_[place].token] = place / kPool;
  pool_keys(weights, scratch);
}

// A stand-in errs more than in proportion to the spread of its pool's scores, times that of its values about
// the head's mean.
void SparseHead::pool_keys(const Channels& weights, const SparseScratch& scratch) const {
  std::fill_n(mean_keys_.data, round_up(pools(), 2) * mean_keys_.pitch, 0.0F);
  std::fill_n(mean_values_.data, round_up(pools(), 2) * mean_values_.pitch, 0.0F);
  constexpr float kWidest = 8;  // so that a few wide pools leave the others some levels
  Channels ones;
  ones.fill(1);
  Channels mean_value{};
  for (int64_t pool = 0; pool < pools(); ++pool) {
    const int count = std::min<int64_t>(kPool, head_.text.keys - pool * kPool);
    operands_.read_keys(grouped_, pool * kPool, count, scratch.keys);
    operands_.read_values(grouped_, pool * kPool, count, scratch.values);
    std::copy_n(centre(scratch.keys, count, dim_).begin(), dim_, mean_keys_[pool]);
    std::copy_n(centre(scratch.values, count, value_dim_).begin(), value_dim_, mean_values_[pool]);
    float farthest = 0;
    for (int key = 0; key < count; ++key)
      farthest = std::max(farthest, weighted_square(scratch.keys[key], weights, dim_));
    pools_[pool] = {std::sqrt(farthest), dot(squares(scratch.values, count, value_dim_), ones, value_dim_)};
    for (int64_t i = 0; i < value_dim_; ++i) mean_value[i] += mean_values_[pool][i] / pools();
  }
  double total = std::numeric_limits<double>::min();
  for (int64_t pool = 0; pool < pools(); ++pool) {
    Channels away;
    for (int64_t i = 0; i < value_dim_; ++i) away[i] = mean_values_[pool][i] - mean_value[i];
    auto& [radius, harm] = pools_[pool];
    total += harm =
        radius * radius * std::exp(std::min(radius, kWidest)) * (harm + dot(away, away, value_dim_));
  }
  for (int64_t pool = 0; pool < pools(); ++pool) pools_[pool].harm = pools_[pool].harm / total * pools();
}

// Adds the squares of the pools' weights in a tile of queries. No sample finds a rare query that one key
// takes by surprise, so a pool whose farthest key could take much of any query's weight gets infinity.
void SparseHead::weigh_pools(std::span<const Ranked> tile, const SparseScratch& scratch) const {
  constexpr float kMuch = 0.5F;
  // A score passes this many radii in a share of the rows that is far below the budget's square.
  const float radii = std::sqrt(2 * (std::log(32.0F) - 2 * std::log(args_.sparse_error)));
  const AttentionSteps& wide = routines_.wide;
  const int lanes = wide.lanes;
  std::array<float, kMostLanes> reach;
  const int count = std::ssize(tile);
  for (int lane = 0; lane < lanes; ++lane) reach[lane] = radii * tile[std::min(lane, count - 1)].rank;
  fill_lanes(tile, scratch);
  wide.score(scratch.queries, dim_, mean_keys_.data, mean_keys_.pitch, pools(), scratch.scores);
  std::copy_n(scratch.scores, pools() * lanes, scratch.weights);
  std::array<float, kMostLanes> limit;
  std::array<float, kMostLanes> sum{};
  std::array<float, kMostLanes> share;
  limit.fill(-kInfinity);
  wide.soften(scratch.weights, pools(), false, limit.data(), sum.data(), share.data());
  for (int lane = 0; lane < lanes; ++lane) {
    share[lane] = lane < count ? 1 / sum[lane] : 0;
    limit[lane] += std::log(sum[lane] * kPool);
  }
  keep_own_keys(tile, limit.data(), scratch);
  for (int lane = 0; lane < lanes; ++lane) limit[lane] += std::log(kMuch);
  for (int64_t pool = 0; pool < pools(); ++pool) {
    const float radius = pools_[pool].radius;
    const float* scores = scratch.scores + pool * lanes;
    const float* weights = scratch.weights + pool * lanes;
    float added = 0;
#pragma omp simd reduction(+ : added)
    for (int lane = 0; lane < lanes; ++lane) {
      const float weight = weights[lane] * share[lane] + kLeastWeight;
      added += weight * weight + (scores[lane] + reach[lane] * radius < limit[lane] ? 0 : kInfinity);
    }
    scratch.squares[pool] += added;
  }
}

// A token's own key can match it far better than a pool's radius suggests, so its pool gets infinity once
// its weight passes the budget. Queries that are fewer than the keys may be the first tokens or the last.
void SparseHead::keep_own_keys(std::span<const Ranked> tile, const float* log_sums,
                               const SparseScratch& scratch) const {
  const int lanes = routines_.wide.lanes;
  const int count = std::ssize(tile);
  for (const int shift : {0, head_.text.keys - head_.text.queries}) {
    std::array<Ranked, kMostLanes> own;
    for (int lane = 0; lane < count; ++lane)
      own[lane].token = std::clamp<int64_t>(tile[lane].token + shift, 0, head_.text.keys - 1);
    read_keys(std::span(own).first(count), scratch.keys);
    for (int lane = 0; lane < count; ++lane) {
      float score = 0;
      for (int64_t i = 0; i < dim_; ++i) score += scratch.queries[i * lanes + lane] * scratch.keys[lane][i];
      if (score > log_sums[lane] + std::log(args_.sparse_error))
        scratch.squares[pool_of_key_[own[lane].token]] = kInfinity;
    }
    if (head_.text.keys == head_.text.queries) break;
  }
}

// From one level to the next, a pool's importance halves. Level 0 never stands in: it has a last pool that is
// not full, and all whose importance is not finite.
void SparseHead::find_levels(int64_t block, const SparseScratch& scratch, uint8_t* levels) const {
  const int lanes = routines_.wide.lanes;
  const int64_t end = std::min((block + 1) * kSparseBlock, std::ssize(queries_));
  std::fill_n(scratch.squares, pools(), 0.0F);
  for (int64_t first = block * kSparseBlock; first < end; first += lanes)
    weigh_pools(queries_.subspan(first, std::min<int64_t>(lanes, end - first)), scratch);
  for (int64_t pool = 0; pool < pools(); ++pool) {
    const float importance =
        scratch.squares[pool] * pools_[pool].harm / kSparseBlock + kLeastWeight * kLeastWeight;
    levels[pool] = std::isfinite(importance) ? std::clamp(3 - std::ilogb(importance), 1, kLevels - 1) : 0;
  }
  if (head_.text.keys % kPool != 0) levels[pools() - 1] = 0;
}

void SparseHead::measure(int64_t tile, const SparseScratch& scratch) const {
  if (!is_long()) return;
  const int lanes = routines_.wide.lanes;
  const std::span<Sample> samples = samples_.subspan(tile * lanes, lanes);
  for (int lane = 0; lane < lanes; ++lane) {
    uint8_t* levels = scratch.levels + lane * pools();
    const int64_t block = samples[lane].place / kSparseBlock;
    if (lane > 0 && samples[lane - 1].place / kSparseBlock == block) {
      std::copy_n(levels - pools(), pools(), levels);
    } else {
      find_levels(block, scratch, levels);
    }
    for (int64_t pool = 0; pool < pools(); ++pool) ++samples[lane].pools[levels[pool]];
  }
  std::array<Ranked, kMostLanes> tokens;
  for (int lane = 0; lane < lanes; ++lane) tokens[lane] = queries_[samples[lane].place];
  fill_lanes(std::span(tokens).first(lanes), scratch);
  sum_by_level(lanes, scratch);
  for (int lane = 0; lane < lanes; ++lane)
    find_errors(scratch.sums + int64_t{lane} * kLevels * 2 * (value_dim_ + 1), samples[lane]);
}

// Sums each row's weighted values, and after them its weights, by the level of their pool: both as they are,
// and as the stand-ins give them.
void SparseHead::sum_by_level(int lanes, const SparseScratch& scratch) const {
  constexpr float kHeadroom = 20;  // how far a score may pass its row's reference
  const AttentionSteps& wide = routines_.wide;
  const int64_t width = value_dim_ + 1;
  const int64_t row_floats = int64_t{kLevels} * 2 * width;
  std::fill_n(scratch.sums, lanes * row_floats, 0.0F);
  std::fill_n(scratch.out, scratch.values.pitch * lanes, 0.0F);
  std::array<float, kMostLanes> references;
  references.fill(-kInfinity);
  for (int64_t pool = 0; pool < pools(); ++pool) {
    const int count = std::min<int64_t>(kPool, head_.text.keys - pool * kPool);
    operands_.read_keys(grouped_, pool * kPool, count, scratch.keys);
    operands_.read_values(grouped_, pool * kPool, count, scratch.values);
    wide.score(scratch.queries, dim_, scratch.keys.data, scratch.keys.pitch, count, scratch.scores);
    std::array<float, kMostLanes> mean{};
    for (int key = 0; key < count; ++key) {
      for (int lane = 0; lane < lanes; ++lane) mean[lane] += scratch.scores[key * lanes + lane];
    }
    std::array<float, kMostLanes> maximum;
    std::array<float, kMostLanes> sum{};
    std::array<float, kMostLanes> rescale;
    maximum.fill(-kInfinity);
    wide.soften(scratch.scores, count, false, maximum.data(), sum.data(), rescale.data());
    wide.gather(scratch.scores, scratch.values.data, scratch.values.pitch, count, value_dim_, rescale.data(),
                scratch.out);

    for (int lane = 0; lane < lanes; ++lane) {
      float* row = scratch.sums + lane * row_floats;
      float& reference = references[lane];
      if (maximum[lane] > reference + kHeadroom) {
        const float factor = relative_weight(reference - maximum[lane]);
        for (int64_t i = 0; i < row_floats; ++i) row[i] *= factor;
        reference = maximum[lane];
      }
      float* exact = row + int64_t{scratch.levels[lane * pools() + pool]} * 2 * width;
      float* pooled = exact + width;
      const float weight = relative_weight(maximum[lane] - reference);
      const float stand_in = relative_weight(mean[lane] / count - reference) * count;
      for (int64_t i = 0; i < value_dim_; ++i) exact[i] += weight * scratch.out[i * lanes + lane];
      for (int64_t i = 0; i < value_dim_; ++i) pooled[i] += stand_in * mean_values_[pool][i];
      exact[value_dim_] += weight * sum[lane];
      pooled[value_dim_] += stand_in;
    }
  }
}

void SparseHead::find_errors(const float* sums, Sample& sample) const {
  using Sum = std::array<double, kMaxRecipeDim + 1>;
  const int64_t width = value_dim_ + 1;
  Sum whole{};
  for (int64_t level = 0; level < kLevels; ++level) {
    for (int64_t i = 0; i < width; ++i) whole[i] += sums[2 * level * width + i];
  }
  const auto squared = [&](const auto& element) {
    double total = 0;
    for (int64_t i = 0; i < value_dim_; ++i) total += element(i) * element(i);
    return total * sample.rows;
  };
  const auto right = [&](int64_t i) { return whole[i] / whole[value_dim_]; };
  sample.size = squared(right);
  Sum near = whole;
  for (int64_t cut = kLevels - 1; cut > 0; --cut) {
    const float* exact = sums + 2 * cut * width;
    for (int64_t i = 0; i < width; ++i) near[i] += static_cast<double>(exact[width + i]) - exact[i];
    sample.error[cut] = squared([&](int64_t i) { return near[i] / near[value_dim_] - right(i); });
  }
}

// A few rows make most of the error, and a sample tends to miss them. So it must show less than the budget,
// by a fixed share and by several of its own standard errors. NaN fails.
bool SparseHead::keeps_budget(int cut) const {
  constexpr double kShare = 0.8;
  constexpr double kStandardErrors = 3;
  const double allowed = std::pow(kShare * args_.sparse_error, 2);
  double sum = 0;
  double squares = 0;
  for (const Sample& sample : samples_) {
    const double excess = sample.error[cut] - allowed * sample.size;
    sum += excess;
    squares += excess * excess;
  }
  const double variance = squares - sum * sum / static_cast<double>(samples_.size());
  return sum + kStandardErrors * std::sqrt(std::max(variance, 0.0)) <= 0;
}

void SparseHead::choose_cut() const {
  constexpr double kLeastSaving = 0.15;  // which grouped tokens and stand-ins cost
  *cut_ = kLevels;
  if (!is_long()) return;
  int cut = kLevels;
  double saved = 0;
  for (; cut > 1 && keeps_budget(cut - 1); --cut) {
    for (const Sample& sample : samples_) saved += static_cast<double>(sample.rows) * sample.pools[cut - 1];
  }
  if (saved >= kLeastSaving * static_cast<double>(pools()) * head_.text.queries) *cut_ = cut;
}

std::span<const uint8_t> SparseHead::standing_in(int64_t place, const SparseScratch& scratch) const {
  const std::span levels(scratch.levels, pools());
  find_levels(place / kSparseBlock, scratch, levels.data());
  for (uint8_t& level : levels) level = level >= *cut_ ? 1 : 0;
  return levels;
}

}  // namespace nb::cpu
