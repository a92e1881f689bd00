/* The tools behind the `narrowbit` program, for other programs: a JSON request in, a JSON result out.
 * docs/command-line.md gives the fields of both. */
#ifndef NARROWBIT_TOOLS_H
#define NARROWBIT_TOOLS_H

#include <narrowbit/narrowbit.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Receives one JSON object at a time, whose "event" is "progress" (with "share" and "step"), "result"
 * or "failure". Only `check` calls it from threads other than the caller's, and never from two at
 * once. Answering a progress event with anything but 0 stops the tool, which still succeeds, with
 * "interrupted" set and the results so far. */
typedef int (*nb_tool_callback)(const char* event, void* user);

/* Runs "info", "check", "bench", "tune", "race" or "explain". `callback` may be NULL. `*result` is valid
 * until the calling thread runs another tool. A tool that ran and found a fault succeeds, with
 * "passed" false. */
NB_API nb_status nb_run_tool(const char* tool, const char* request, nb_tool_callback callback, void* user,
                             const char** result);

#ifdef __cplusplus
}
#endif
#endif /* NARROWBIT_TOOLS_H */
