// Tuning tables on disk. Writers take turns under a lock on the folder and replace the file by
// renaming, so readers need no lock and an interrupted writer leaves the old table whole.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "core/error.hpp"
#include "dispatch/table.hpp"

namespace nb {
namespace {

namespace fs = std::filesystem;

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    check(number_ >= 0);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  // Held until the descriptor closes.
  void lock() const {
    while (flock(number_, LOCK_EX) != 0) check(errno == EINTR);
  }

  void write_durably(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(number_, bytes.data(), bytes.size());
      check(written >= 0 || errno == EINTR);
      bytes.remove_prefix(std::max<ssize_t>(written, 0));
    }
    check(fsync(number_) == 0);
  }

 private:
  static void check(bool succeeded) {
    if (!succeeded) throw std::system_error(errno, std::generic_category());
  }

  int number_;
};

// Stops one byte past the limit, which the parser then reports.
std::string read_bytes(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) fail(NB_INVALID_VALUE, "{} is not a regular file", file.string());
  std::ifstream stream(file, std::ios::binary | std::ios::ate);
  std::string bytes(stream ? std::min<size_t>(stream.tellg(), kMaxTableBytes + 1) : 0, '\0');
  if (!stream.seekg(0).read(bytes.data(), std::ssize(bytes))) {
    fail(NB_INVALID_VALUE, "{} cannot be read: {}", file.string(), std::generic_category().message(errno));
  }
  return bytes;
}

fs::path set_aside(const fs::path& file) {
  for (int number = 1;; ++number) {
    fs::path aside = text("{}.unread{}", file.string(), number);
    if (fs::exists(aside)) continue;
    fs::rename(file, aside);
    return aside;
  }
}

// Returns a warning, if there is one.
std::string rewrite(const fs::path& file, const Tables& added) {
  fs::create_directories(file.parent_path());
  const Descriptor folder(file.parent_path(), O_RDONLY | O_DIRECTORY);
  folder.lock();
  Tables tables;
  std::string warning;
  if (const std::string bytes = fs::exists(file) ? read_bytes(file) : ""; !bytes.empty()) {
    try {
      tables = parse_tables(bytes, file.string());
    } catch (const Error& error) {
      warning = text("{}; it is kept as {}", error.what(), set_aside(file).string());
    }
  }
  merge_tables(tables, added);
  const std::string json = to_json(tables);
  if (json.size() > kMaxTableBytes)
    fail(NB_INVALID_VALUE, "{} would grow past {} MiB", file.string(), kMaxTableBytes >> 20);
  const fs::path draft = text("{}.draft{}", file.string(), getpid());
  try {
    Descriptor(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW).write_durably(json);
    fs::rename(draft, file);
  } catch (const std::system_error&) {
    unlink(draft.c_str());
    throw;
  }
  return warning;
}

}  // namespace

Tables read_tables(const fs::path& file) { return parse_tables(read_bytes(file), file.string()); }

void add_to_file(const fs::path& file, const Tables& tables) {
  try {
    const std::string warning = rewrite(fs::weakly_canonical(fs::absolute(file)), tables);
    if (!warning.empty()) warn(warning);
  } catch (const std::system_error& error) {
    fail(NB_INVALID_VALUE, "{} cannot be written: {}", file.string(), error.code().message());
  }
}

}  // namespace nb
