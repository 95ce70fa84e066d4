// The process's one pool of threads for work that would hold the event loop too long, such as
// large copies, JSON and compression.
//
// Threads start when there is work and end when they have been idle for a while, so the pool needs
// no shutdown, and a forked child gets a new one. They give way to any thread that wakes on their
// core, but keep a share of it on a busy machine.
#pragma once

#include <cstddef>
#include <functional>

namespace pyruntime {

// The loop copies up to this many bytes for a request itself, which takes about 100 µs. Handing
// less to a thread would save other requests little, and delay this one.
inline constexpr std::size_t max_copied_on_loop = 768 << 10;

// Bulk threads that start from now on take the calling thread's cores, and a priority below its
// own. They cannot inherit either, since a CpuHandoff may have pinned whichever thread starts them.
void configure_bulk_threads();

// Runs `work` on a bulk thread, and destroys it there. It must not throw. Throws Error if there is
// no thread and none can be started.
void run_on_bulk_thread(std::function<void()> work);

// Calls `piece` once with each index below `count`, on this thread and on as many bulk threads as
// there are spare cores. Pieces begin in order. If any throws, one such exception is rethrown.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& piece);

}  // namespace pyruntime
