// Passes arenas' descriptors to a worker, each before the first batch that refers to it, and
// slabs' descriptors either way.
#pragma once

#include <optional>
#include <utility>

#include "pool/arena.h"

namespace pyruntime {

std::pair<Descriptor, Descriptor> make_arena_socket();

// Neither blocks. Sending fails if the worker has gone, or is far behind.
bool send_arena(const Descriptor& socket, ArenaId id, const Descriptor& file);
std::optional<std::pair<ArenaId, Descriptor>> receive_arena(const Descriptor& socket);

}  // namespace pyruntime
