// Every file in tuning/ must be in the library, and every entry in it must decide a choice.
#include "dispatch/backends.hpp"
#include "dispatch/dispatcher.hpp"
#include "dispatch/made_up.hpp"
#include "support/cards.hpp"
#include "support/errors.hpp"
#include "support/tuning_folder.hpp"

namespace nb {
namespace {

// Add a card here when a table ships for it.
std::vector<Device> known_cards() { return {test::h100(), made_up::card()}; }

// Listing a vendor's configurations needs its library and the card, so only its kernel's name is checked.
template <class Problem>
bool reachable(Dispatcher& dispatcher, const Backend& backend, const Device& card, const Problem& problem,
               const Winner& winner) {
  using Op = OpOf<Problem>;
  if (!backend.runtime) return true;  // left out of this build
  if (backend.vendor) {
    return std::ranges::any_of(backend.kernels<Op>(),
                               [&](const auto* kernel) { return winner.kernel.ends_with(kernel->name); });
  }
  const auto choice = dispatcher.choose<Op>(problem, card, &backend);
  return choice && choice->source != kCostModel && choice->candidate.name() == winner.kernel &&
         choice->candidate.config.name == winner.config;
}

std::vector<std::string> unreachable(std::span<const Backend* const> backends,
                                     std::span<const ShippedFile> files) {
  const test::TuningFolder no_user_tables;
  const test::Warnings muted;
  const std::vector<Device> cards = known_cards();
  Dispatcher dispatcher(backends, files);
  std::vector<std::string> faults;
  for (const ShippedFile& file : files) {
    for (const auto& [id, table] : parse_tables(file.json, file.name)) {
      const auto card = std::ranges::find(cards, id, DeviceId::of);
      for (const auto& entry : table) {
        const auto backend = std::ranges::find(backends, entry.second.backend, &Backend::name);
        const auto chosen = [&](const auto& problem) {
          return reachable(dispatcher, **backend, *card, problem, entry.second);
        };
        if (card == cards.end() || backend == backends.end() ||
            !std::visit(chosen, parse_problem(entry.first))) {
          faults.push_back(text("{}: {}: {}", file.name, id.name, entry.first));
        }
      }
    }
  }
  return faults;
}

TEST(ShippedTables, EveryFileIsEmbeddedAndEveryEntryIsReachable) {
  std::error_code no_folder;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(SOURCE_FOLDER "/tuning", no_folder)) {
    const std::string name = entry.path().lexically_relative(SOURCE_FOLDER "/tuning");
    EXPECT_EQ(std::ranges::count(shipped_files(), name, &ShippedFile::name), 1) << name;
  }
  EXPECT_THAT(unreachable(all_backends(), shipped_files()), testing::IsEmpty());
}

// The file keeps 0.1.0's names of kernels and configurations. Never edit it.
TEST(ShippedTables, ATableOfTheFirstReleaseAppliesWhole) {
  const std::string json = to_json(read_tables(SOURCE_FOLDER "/tests/dispatch/table_0.1.0.json"));
  const ShippedFile files[] = {{"table_0.1.0.json", json}};
  EXPECT_THAT(unreachable(all_backends(), files), testing::IsEmpty());
}

TEST(ShippedTables, TheCheckCatchesAWrongDeviceOrConfiguration) {
  const auto faults = [](int processors, const char* config) {
    const Table table{{"linear m=1 n=1 k=1 input=fp8_row", {"own", "tiled", config}}};
    const std::string json = to_json({{DeviceId::of(made_up::card(processors)), table}});
    const ShippedFile files[] = {{"card.json", json}};
    return unreachable(made_up::backends(), files).size();
  };
  EXPECT_EQ(faults(132, "slow"), 0);
  EXPECT_EQ(faults(133, "slow"), 1);
  EXPECT_EQ(faults(132, "removed"), 1);
}

}  // namespace
}  // namespace nb
