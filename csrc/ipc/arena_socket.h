// Passes file descriptors of shared memory between the server and a worker, over a Unix socket.
//
// Before the server sends a worker a tensor that lies in another process's arena, it sends that
// arena's descriptor, so that the worker can map it. Descriptors of GPU slabs travel both ways.
#pragma once

#include <optional>
#include <utility>

#include "pool/arena.h"

namespace pyruntime {

// Returns the two ends of a new socket.
std::pair<Descriptor, Descriptor> make_arena_socket();

// Neither of these blocks. Sending returns false if the worker has died or the socket is full, and
// receiving returns nothing if no descriptor is waiting.
bool send_arena(const Descriptor& socket, ArenaId id, const Descriptor& file);
std::optional<std::pair<ArenaId, Descriptor>> receive_arena(const Descriptor& socket);

}  // namespace pyruntime
