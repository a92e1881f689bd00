// Each tool's results as text, printed as they come.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>

#include "arguments.hpp"

namespace cli {

class Printer {
 public:
  virtual ~Printer() = default;
  virtual void progress(const nlohmann::json& /*event*/) {}
  virtual void failure(const nlohmann::json& /*event*/) {}
  virtual void result(const nlohmann::json& /*event*/) {}
  virtual void finish(const nlohmann::json& /*whole*/) {}
};

std::unique_ptr<Printer> make_printer(const Command& command);

}  // namespace cli
