#include "core/fork.hpp"

#include <pthread.h>

namespace nb {
namespace {

// Readers go before a waiting writer, which lets a thread take it again.
pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
bool forked = false;

// Registered at load time: the parent's threads may have been started by another library.
[[maybe_unused]] const int fork_watch =
    pthread_atfork([] { pthread_rwlock_wrlock(&gate); }, [] { pthread_rwlock_unlock(&gate); },
                   [] {
                     forked = true;
                     pthread_rwlock_init(&gate, nullptr);  // its writer was the parent's thread
                   });

}  // namespace

ForkDelay::ForkDelay() { pthread_rwlock_rdlock(&gate); }
ForkDelay::~ForkDelay() { pthread_rwlock_unlock(&gate); }

bool is_forked_child() { return forked; }

}  // namespace nb
