// A model's config.json, read key by key with messages that name the file and the key.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nb::measure {

class ModelConfig {
 public:
  // Where families spell one setting differently, the first of the keys that is there counts. A key
  // that is null is not there.
  using Keys = std::initializer_list<std::string_view>;

  static constexpr int64_t kMaxBytes = 8 << 20;

  // A config file, or a folder that holds config.json.
  static ModelConfig read(const std::string& path);

  // A nested `text_config` takes the place of the whole.
  ModelConfig(std::string_view json, std::string source);

  bool has(std::string_view key) const;
  std::optional<int64_t> optional_size(Keys keys, int64_t most, int64_t least = 1) const;
  int64_t size(Keys keys, int64_t most, int64_t least = 1) const;
  bool flag(Keys keys, bool fallback) const;
  std::string word(std::string_view key) const;                // empty if it is not there
  std::vector<std::string> words(std::string_view key) const;  // likewise
  int64_t length(std::string_view key) const;                  // of a list; 0 if it is not there

  [[noreturn]] void reject(std::string_view key, std::string_view problem) const;

 private:
  const nlohmann::json* find(std::string_view key) const;
  [[noreturn]] void reject_value(std::string_view key, std::string_view expected) const;

  std::string source_;
  std::string prefix_;  // of keys in messages
  std::shared_ptr<const nlohmann::json> root_;
};

}  // namespace nb::measure
