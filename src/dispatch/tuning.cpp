#include "dispatch/tuning.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <utility>

#include "core/error.hpp"
#include "core/fork.hpp"
#include "core/names.hpp"

namespace nb {
namespace {

namespace fs = std::filesystem;

// `tune` writes files with this prefix, and they override the others in the user's folder.
constexpr std::string_view kTunedPrefix = "tuned-";
// A race's files yield to all others.
constexpr std::string_view kRacedPrefix = "raced-";

bool has_prefix(const fs::path& file, std::string_view prefix) {
  return file.filename().string().starts_with(prefix);
}

fs::path path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value ? value : "";
}

std::string file_name(std::string_view prefix, const Device& device) {
  std::string stem = text("{}{}-{}-{}", prefix, name(device.kind), device.name, device.processors);
  for (char& c : stem) {
    const auto byte = static_cast<unsigned char>(c);
    c = byte < 128 && std::isalnum(byte) ? static_cast<char>(std::tolower(byte)) : '-';
  }
  return stem + ".json";
}

// A folder that is missing or cannot be listed holds no tables.
std::vector<fs::path> table_files(const fs::path& folder) {
  std::set<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".json") found.insert(entry->path());
  }
  std::vector<fs::path> files(found.begin(), found.end());
  std::ranges::stable_sort(files, {}, [](const fs::path& file) {
    return has_prefix(file, kRacedPrefix) ? 0 : (has_prefix(file, kTunedPrefix) ? 2 : 1);
  });
  return files;
}

}  // namespace

fs::path user_tuning_folder() {
  if (fs::path folder = path_from_environment("NARROWBIT_TUNING_DIR"); !folder.empty()) return folder;
  fs::path cache = path_from_environment("XDG_CACHE_HOME");
  if (!cache.is_absolute()) cache = path_from_environment("HOME") / ".cache";
  return cache.is_absolute() ? cache / "narrowbit" / "tuning" : fs::path();
}

void Tuning::add(std::vector<Layer>& layers, std::string source, Tables tables) {
  if (const auto earlier = std::ranges::find(layers, source, &Layer::source); earlier != layers.end()) {
    merge_tables(earlier->tables, tables);
    tables = std::move(earlier->tables);
    layers.erase(earlier);
  }
  layers.push_back({std::move(source), std::move(tables)});
}

void Tuning::read_new_sources() {
  const auto try_adding = [&](std::vector<Layer>& layers, const std::string& source, const auto& read) {
    try {
      add(layers, source, read());
    } catch (const Error& error) {
      warnings_.push_back(text("{}; it is ignored", error.what()));
    }
  };
  for (const ShippedFile& file : std::exchange(shipped_files_, {})) {
    const std::string source = text("shipped table {}", file.name);
    try_adding(shipped_, source, [&] { return parse_tables(file.json, source); });
  }
  if (fs::path folder = user_tuning_folder(); folder != folder_) {
    if (!folder_.empty()) ++generation_;
    user_.clear();
    for (const fs::path& file : table_files(folder))
      try_adding(user_, file.string(), [&] { return read_tables(file); });
    folder_ = std::move(folder);
  }
}

std::vector<Tuning::Found> Tuning::find(const Device& device, const AnyProblem& problem) {
  const DeviceId id = DeviceId::of(device);
  const std::string key = to_text(key_of(problem));
  const Lock lock(mutex_);
  read_new_sources();
  std::vector<Found> found;
  for (const auto* layers : {&shipped_, &loaded_, &user_}) {
    for (const Layer& layer : *layers) {
      const auto table = layer.tables.find(id);
      if (table != layer.tables.end() && table->second.contains(key)) {
        found.insert(found.begin(), {table->second.at(key), layer.source});
      }
    }
  }
  return found;
}

void Tuning::load(std::string_view json, std::string_view source) {
  Tables tables = parse_tables(json, source);
  const Lock lock(mutex_);
  add(loaded_, std::string(source), std::move(tables));
  ++generation_;
}

fs::path Tuning::store(const Device& device, const AnyProblem& problem, const Winner& winner,
                       const fs::path& output) {
  const fs::path folder = user_tuning_folder();
  if (output.empty() && folder.empty()) {
    fail(NB_INVALID_VALUE, "there is no folder for tuning tables: set NARROWBIT_TUNING_DIR or HOME");
  }
  fs::path file = output.empty() ? folder / file_name(kTunedPrefix, device) : output;
  Tables tables;
  tables[DeviceId::of(device)][to_text(key_of(problem))] = winner;
  add_to_file(file, tables);
  const Lock lock(mutex_);
  read_new_sources();
  add(user_, file.string(), std::move(tables));
  ++generation_;
  return file;
}

std::string Tuning::store_raced(const Device& device, const AnyProblem& problem, const Winner& winner) {
  std::string source = "a race in this process";
  try {
    if (const fs::path folder = user_tuning_folder(); !folder.empty())
      return store(device, problem, winner, folder / file_name(kRacedPrefix, device));
  } catch (const Error& error) {
    source = text("{}, since {}", source, error.what());
  }
  load(to_json({{DeviceId::of(device), {{to_text(key_of(problem)), winner}}}}), source);
  return source;
}

void Tuning::note_stale(const Found& found, std::string_view problem) {
  if (has_prefix(found.source, kRacedPrefix)) return;  // nobody asked for it, and the next race replaces it
  const Lock lock(mutex_);
  if (!stale_sources_.insert(found.source).second) return;
  const Winner& winner = found.winner;
  warnings_.push_back(
      text("{} is stale: it names {} for `{}`, which this build does not offer; such entries are ignored",
           found.source, in_quotes(text("{} {} {}", winner.backend, winner.kernel, winner.config)), problem));
}

void Tuning::give_warnings() {
  std::vector<std::string> warnings;
  {
    const Lock lock(mutex_);
    warnings.swap(warnings_);
  }
  for (const std::string& warning : warnings) warn(warning);
}

}  // namespace nb
