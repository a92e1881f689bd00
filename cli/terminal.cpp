#include "terminal.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <indicators/progress_bar.hpp>
#include <indicators/terminal_size.hpp>
#include <iostream>

namespace cli {
namespace {

std::atomic<bool> asked_to_stop = false;
std::array<char, 2048> last_words{};  // made ahead, since a signal handler cannot format
bool bar_drawn = false;

void on_signal(int signal) {
  if (signal == SIGINT && !asked_to_stop.exchange(true)) return;
  [[maybe_unused]] const auto written =
      write(STDERR_FILENO, last_words.data(), std::strlen(last_words.data()));
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void handle_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT})
    std::signal(signal, on_signal);
}

bool interrupted() { return asked_to_stop; }

void note_step(const std::string& step) {
  std::snprintf(last_words.data(), last_words.size(), "\nnarrowbit: ended by a signal during: %s\n",
                step.c_str());
}

void draw_progress(double share, const std::string& step) {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  if (!terminal) return;
  namespace option = indicators::option;
  constexpr size_t kBarWidth = 24;
  constexpr size_t kFixedWidth = kBarWidth + 20;
  static indicators::ProgressBar bar{option::BarWidth{kBarWidth}, option::ShowPercentage{true},
                                     option::ShowElapsedTime{true}, option::Stream{std::cerr}};
  bar.set_option(
      option::PostfixText{step.substr(0, std::max(indicators::terminal_width(), kFixedWidth) - kFixedWidth)});
  bar.set_progress(static_cast<size_t>(100 * share));
  bar_drawn = true;
}

void clear_progress() {
  if (bar_drawn) std::cerr << "\r\033[K" << std::flush;
  bar_drawn = false;
}

}  // namespace cli
