#include "measure/model_config.hpp"

#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "core/names.hpp"

namespace nb::measure {

using nlohmann::json;

ModelConfig ModelConfig::read(const std::string& path) {
  std::filesystem::path file = path;
  std::error_code error;
  if (std::filesystem::is_directory(file, error)) file /= "config.json";
  std::ifstream stream(file, std::ios::binary);
  std::string bytes(kMaxBytes + 1, '\0');
  stream.read(bytes.data(), std::ssize(bytes));
  if (!stream && !stream.eof()) fail(NB_INVALID_VALUE, "{}: {}", file.string(), std::strerror(errno));
  if (stream.gcount() > kMaxBytes) {
    fail(NB_INVALID_VALUE, "{}: larger than {} MB, so not a model's config", file.string(), kMaxBytes >> 20);
  }
  bytes.resize(stream.gcount());
  return {bytes, file.string()};
}

ModelConfig::ModelConfig(std::string_view json_text, std::string source) : source_(std::move(source)) {
  try {
    root_ = std::make_shared<const json>(json::parse(json_text));
  } catch (const json::exception& error) {
    constexpr size_t kLongestCause = 200;
    const std::string_view cause = error.what();
    fail(NB_INVALID_VALUE, "{}: not JSON in UTF-8: {}", source_,
         cause.substr(cause.find(']') + 2, kLongestCause));
  }
  if (!root_->is_object())
    fail(NB_INVALID_VALUE, "{}: holds a JSON {}; expected an object", source_, root_->type_name());
  if (const json* nested = find("text_config")) {
    if (!nested->is_object()) reject_value("text_config", "an object");
    root_ = {root_, nested};
    prefix_ = "text_config.";
  }
}

const json* ModelConfig::find(std::string_view key) const {
  const auto found = root_->find(key);
  return found == root_->end() || found->is_null() ? nullptr : &*found;
}

bool ModelConfig::has(std::string_view key) const { return find(key) != nullptr; }

std::optional<int64_t> ModelConfig::optional_size(Keys keys, int64_t most, int64_t least) const {
  for (const std::string_view key : keys) {
    const json* value = find(key);
    if (value == nullptr) continue;
    const double number = value->is_number() ? value->get<double>() : std::nan("");
    if (number != std::floor(number) || number < least || number > most) {
      reject_value(key, text("a whole number from {} to {}", least, most));
    }
    return static_cast<int64_t>(number);
  }
  return std::nullopt;
}

int64_t ModelConfig::size(Keys keys, int64_t most, int64_t least) const {
  if (const auto value = optional_size(keys, most, least)) return *value;
  reject(*keys.begin(), "is missing");
}

bool ModelConfig::flag(Keys keys, bool fallback) const {
  for (const std::string_view key : keys) {
    const json* value = find(key);
    if (value == nullptr) continue;
    if (!value->is_boolean()) reject_value(key, "true or false");
    return value->get<bool>();
  }
  return fallback;
}

std::string ModelConfig::word(std::string_view key) const {
  const json* value = find(key);
  if (value == nullptr) return "";
  if (!value->is_string()) reject_value(key, "a string");
  return value->get<std::string>();
}

std::vector<std::string> ModelConfig::words(std::string_view key) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &json::is_string))
    reject_value(key, "a list of strings");
  return value->get<std::vector<std::string>>();
}

int64_t ModelConfig::length(std::string_view key) const {
  const json* value = find(key);
  if (value == nullptr) return 0;
  if (!value->is_array()) reject_value(key, "a list");
  return static_cast<int64_t>(value->size());
}

void ModelConfig::reject(std::string_view key, std::string_view problem) const {
  fail(NB_INVALID_VALUE, "{}: {}{} {}", source_, prefix_, key, problem);
}

void ModelConfig::reject_value(std::string_view key, std::string_view expected) const {
  const json& value = *find(key);
  std::string shown = value.is_structured() ? text("an {}", value.type_name()) : value.dump();
  if (value.is_string()) shown = in_quotes(value.get<std::string>());
  reject(key, text("is {}; expected {}", shown, expected));
}

}  // namespace nb::measure
