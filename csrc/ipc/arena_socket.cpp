#include "ipc/arena_socket.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "base/status.h"

namespace pyruntime {
namespace {

// An arena's id, with room for one descriptor.
struct DescriptorMessage {
  explicit DescriptorMessage(ArenaId arena = 0) : id(arena) {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  ArenaId id;
  iovec body{&id, sizeof id};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

std::pair<Descriptor, Descriptor> make_arena_socket() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()),
          "socketpair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

bool send_arena(const Descriptor& socket, ArenaId id, const Descriptor& file) {
  DescriptorMessage message(id);
  const int fd = file.get();
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof fd);
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) > 0;
}

std::optional<std::pair<ArenaId, Descriptor>> receive_arena(const Descriptor& socket) {
  DescriptorMessage message;
  if (recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) return std::nullopt;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr) throw Error(Code::internal, "too many files are open");
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return std::pair(message.id, Descriptor(fd));
}

}  // namespace pyruntime
