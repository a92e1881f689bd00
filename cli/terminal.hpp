// Progress on a terminal, and what happens on signals.
#pragma once

#include <string>

namespace cli {

// The first Ctrl-C only sets `interrupted`. A second, a kill or a crash names the step that was
// running, and then ends the program as usual.
void handle_signals();
bool interrupted();

// Notes the step, and draws a bar if standard error is a terminal.
void show_progress(double share, const std::string& step);
void clear_progress();

}  // namespace cli
