// Passes arenas' descriptors to a worker, each before the first job that refers to it.
#pragma once

#include <optional>
#include <utility>

#include "pool/arena.h"

namespace pyruntime {

std::pair<Descriptor, Descriptor> make_arena_socket();

// Neither blocks. Sending fails if the worker has gone, or is far behind.
bool send_arena(const Descriptor& socket, const Arena& arena);
std::optional<std::pair<ArenaId, Descriptor>> receive_arena(const Descriptor& socket);

}  // namespace pyruntime
