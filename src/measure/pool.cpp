#include "measure/pool.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <tuple>

#include "core/host.hpp"
#include "core/lru_cache.hpp"

namespace nb::measure {
namespace {

constexpr int64_t kElements = 1 << 18;
constexpr size_t kLongestRun = 16 << 10;
constexpr double kLargestSigma = 3.5;  // the normal value that the largest code stands for

enum class Kind : uint8_t { floats, codes, scales };
using Key = std::tuple<Kind, int, Distribution, double, int>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    const auto& [kind, type, distribution, deviation, stream] = key;
    return ((static_cast<size_t>(kind) * 16 + type) * 16 + static_cast<size_t>(distribution)) * 16 + stream;
  }
};

std::shared_ptr<const Pool> cached(const Key& key, DType dtype, const std::function<double(Random&)>& next) {
  static LruCache<Key, Pool, KeyHash> pools(256);
  return pools.get(key, [&] {
    Pool pool{std::vector<std::byte>(kElements * size_of(dtype))};
    Random random(KeyHash()(key));
    const TensorView view{{pool.bytes.data()}, dtype};
    for (int64_t index = 0; index < kElements; ++index) store(view, index, static_cast<float>(next(random)));
    return pool;
  });
}

class Drawer {
 public:
  explicit Drawer(Distribution distribution) : distribution_(distribution) {}

  double operator()(Random& random, double deviation) {
    if (distribution_ == Distribution::integers) return static_cast<double>(random() % 5) - 2;
    if (distribution_ == Distribution::constant) return deviation;
    const double value = normal_(random) * deviation;
    if (distribution_ == Distribution::positive) return std::abs(value);
    if (distribution_ == Distribution::outliers && random() % 1000 == 0) return 10 * value;
    if (distribution_ == Distribution::hidden && random() % 4 == 0)
      return -std::numeric_limits<double>::infinity();
    return value;
  }

 private:
  Distribution distribution_;
  std::normal_distribution<double> normal_;
};

}  // namespace

void Pool::fill(std::span<std::byte> to, Random& random) const {
  while (!to.empty()) {
    const size_t length = std::min(to.size(), kLongestRun);
    const size_t start = random() % (bytes.size() - length) / sizeof(float) * sizeof(float);
    std::copy_n(bytes.data() + start, length, to.data());
    to = to.subspan(length);
  }
}

std::shared_ptr<const Pool> float_pool(DType dtype, Distribution distribution, double deviation, int stream) {
  Drawer draw(distribution);
  return cached({Kind::floats, static_cast<int>(dtype), distribution, deviation, stream}, dtype,
                [&](Random& random) {
                  const double value = draw(random, deviation);
                  return dtype == DType::boolean ? static_cast<double>(std::isfinite(value)) : value;
                });
}

std::shared_ptr<const Pool> code_pool(const Format& format, Distribution distribution, int stream) {
  Drawer draw(distribution);
  const CodeType type = format.code;
  const auto code = [&](Random& random) {
    return encode_code(type, static_cast<float>(draw(random, largest_code(type) / kLargestSigma)));
  };
  return cached({Kind::codes, static_cast<int>(type), distribution, 0, stream}, DType::u8,
                [&](Random& random) {
                  if (distribution == Distribution::any_code) {
                    const uint8_t byte = random();
                    return type == CodeType::e4m3 && is_nan(decode_e4m3(byte)) ? 0 : +byte;
                  }
                  const int low = code(random);
                  return format.code_bits() == 8 ? low : low | code(random) << 4;
                });
}

std::shared_ptr<const Pool> scale_pool(const Format& format, Distribution distribution, double deviation,
                                       int stream) {
  const bool integers = distribution == Distribution::integers;
  const double middle = integers ? 0 : deviation * kLargestSigma / largest_code(format.code);
  const Key key{Kind::scales, static_cast<int>(format.scale), Distribution::normal, middle, stream};
  return cached(key, format.scale_dtype(), [&](Random& random) {
    const double exponent = integers ? static_cast<double>(random() % 2)
                                     : std::log2(middle) + std::uniform_real_distribution<>(-1, 1)(random);
    return format.scale == ScaleType::e8m0 ? 127 + std::round(exponent) : std::exp2(exponent);
  });
}

}  // namespace nb::measure
