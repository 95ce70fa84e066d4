// Finds which of this host's users made a connection, and what that user may open. SharedRegions
// asks, so that no client reaches another user's shared memory through the server.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

#include "pool/os_handles.h"

namespace pyruntime {

struct SocketAddress {
  std::string host;  // an IPv4 or IPv6 address
  std::uint16_t port = 0;
};

// The owner of the client's socket. Nothing if it is in another network namespace, or is closed.
std::optional<uid_t> user_of_connection(const SocketAddress& client, const SocketAddress& server);

// Whether a user other than root could open this file for reading and writing.
bool may_read_and_write(uid_t user, const Descriptor& file);

}  // namespace pyruntime
