// Progress on a terminal, and what happens on signals.
#pragma once

#include <string>

namespace cli {

// The first Ctrl-C only sets `interrupted`. A second, a kill or a crash names the step that was
// running, and then ends the program as usual.
void handle_signals();
void note_step(const std::string& step);
bool interrupted();

// Only if standard error is a terminal.
void draw_progress(double share, const std::string& step);
void clear_progress();

}  // namespace cli
