// An empty folder that is the user's tuning folder while this lives.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace nb::test {

class TuningFolder {
 public:
  TuningFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "narrowbit-XXXXXX";
    if (!mkdtemp(pattern.data())) throw std::runtime_error("cannot make " + pattern);
    path_ = pattern;
    setenv("NARROWBIT_TUNING_DIR", path_.c_str(), 1);
  }
  TuningFolder(const TuningFolder&) = delete;
  TuningFolder& operator=(const TuningFolder&) = delete;
  ~TuningFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  void write(const std::filesystem::path& name, const std::string& bytes) const {
    std::ofstream(path_ / name) << bytes;
  }
  std::string read(const std::filesystem::path& name) const {
    std::ostringstream bytes;
    bytes << std::ifstream(path_ / name).rdbuf();
    return bytes.str();
  }

 private:
  std::filesystem::path path_;
};

}  // namespace nb::test
