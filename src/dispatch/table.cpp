// Tuning tables as JSON.
#include "dispatch/table.hpp"

#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "core/names.hpp"
#include "core/problem.hpp"

namespace nb {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 16;
constexpr int64_t kMaxProcessors = 1 << 20;

// Checked before parsing, since each level of a tree costs far more memory than its one byte.
void expect_shallow(std::string_view document) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < document.size(); ++at) {
    const char c = document[at];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      at += c == '\\' ? 1 : 0;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      fail(NB_INVALID_VALUE, "it nests more than {} levels deep", kMaxDepth);
    }
  }
}

const json& member(const json& object, const char* key, bool (json::*has_type)() const noexcept,
                   std::string_view type) {
  const auto found = object.find(key);
  if (found == object.end() || !((*found).*has_type)())
    fail(NB_INVALID_VALUE, "\"{}\" is missing or is not {}", key, type);
  return *found;
}

std::string string_member(const json& object, const char* key) {
  return member(object, key, &json::is_string, "a string");
}
const json& array_member(const json& object, const char* key) {
  return member(object, key, &json::is_array, "an array");
}
uint64_t count_member(const json& object, const char* key) {
  return member(object, key, &json::is_number_unsigned, "a whole number");
}

DeviceId read_device(const json& device) {
  const uint64_t processors = count_member(device, "processors");
  if (processors > kMaxProcessors)
    fail(NB_INVALID_VALUE, "\"processors\" is {}; expected at most {}", processors, kMaxProcessors);
  return {parse_name<DeviceKind>("\"kind\"", string_member(device, "kind")), string_member(device, "name"),
          static_cast<int>(processors)};
}

Tables read_document(std::string_view document) {
  if (document.size() > kMaxTableBytes)
    fail(NB_INVALID_VALUE, "it is larger than {} MiB", kMaxTableBytes >> 20);
  expect_shallow(document);
  const json root = json::parse(document);
  if (const uint64_t version = count_member(root, "version"); version != kTableVersion) {
    fail(NB_INVALID_VALUE, "\"version\" is {}; this build reads version {}", version, kTableVersion);
  }
  Tables tables;
  for (const json& device : array_member(root, "devices")) {
    Table& table = tables[read_device(device)];
    for (const json& entry : array_member(device, "entries")) {
      const auto seconds = entry.find("seconds");
      table[to_text(key_of(parse_problem(string_member(entry, "problem"))))] = {
          string_member(entry, "backend"), string_member(entry, "kernel"), string_member(entry, "config"),
          seconds != entry.end() && seconds->is_number() ? seconds->get<double>() : 0};
    }
  }
  return tables;
}

std::string json_text(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

Tables parse_tables(std::string_view json, std::string_view source) {
  constexpr size_t kShown = 500;  // the parser's messages quote tokens of any length
  const auto refuse = [&](std::string_view cause) {
    return Error(NB_INVALID_VALUE,
                 text("{} is not a usable tuning table: {}", source, cause.substr(0, kShown)));
  };
  try {
    return read_document(json);
  } catch (const Error& error) {
    throw refuse(error.what());
  } catch (const json::exception& error) {
    throw refuse(error.what());
  }
}

// One entry to a line, so that a table reads and diffs well.
std::string to_json(const Tables& tables) {
  std::string devices;
  for (const auto& [device, table] : tables) {
    std::string entries;
    for (const auto& [problem, winner] : table) {
      append_item(entries,
                  text(R"(    {{"problem": {}, "backend": {}, "kernel": {}, "config": {}, "seconds": {}}})",
                       json_text(problem), json_text(winner.backend), json_text(winner.kernel),
                       json_text(winner.config), json_text(winner.seconds)),
                  ",\n");
    }
    append_item(devices,
                text("  {{\"kind\": \"{}\", \"name\": {}, \"processors\": {}, \"entries\": [\n{}\n  ]}}",
                     name(device.kind), json_text(device.name), device.processors, entries),
                ",\n");
  }
  return text("{{\"version\": {}, \"devices\": [\n{}\n]}}\n", kTableVersion, devices);
}

void merge_tables(Tables& tables, const Tables& added) {
  for (const auto& [device, table] : added) {
    for (const auto& [problem, winner] : table) tables[device][problem] = winner;
  }
}

}  // namespace nb
