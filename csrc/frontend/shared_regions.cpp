#include "frontend/shared_regions.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <pwd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>
#include <utility>
#include <vector>

#include "codec/request_rules.h"

namespace pyruntime {
namespace {

bool is_in_group(uid_t user, gid_t group) {
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> strings(16 << 10);
  getpwuid_r(user, &entry, strings.data(), strings.size(), &found);
  if (found == nullptr) return false;
  int count = NGROUPS_MAX;
  std::vector<gid_t> groups(NGROUPS_MAX);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only against a change of locale
  if (getgrouplist(entry.pw_name, entry.pw_gid, groups.data(), &count) < 0) return false;
  groups.resize(static_cast<std::size_t>(count));
  return std::ranges::find(groups, group) != groups.end();
}

// The owner of the client's socket. Nothing if it is in another network namespace, or is closed.
// See sock_diag(7). The question is put from the client's side, so the client is the source.
std::optional<uid_t> user_of_connection(const SocketAddress& client, const SocketAddress& server) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{};
  question.header.nlmsg_len = sizeof question;
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  question.body.sdiag_family = client.host.find(':') == std::string::npos ? AF_INET : AF_INET6;
  question.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = question.body.id;
  id.idiag_sport = htons(client.port);
  id.idiag_dport = htons(server.port);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (inet_pton(question.body.sdiag_family, client.host.c_str(), id.idiag_src) != 1 ||
      inet_pton(question.body.sdiag_family, server.host.c_str(), id.idiag_dst) != 1) {
    return std::nullopt;
  }

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (kernel.get() < 0 || send(kernel.get(), &question, sizeof question, 0) < 0 ||
      recv(kernel.get(), &answer, sizeof answer, MSG_DONTWAIT) < 0 ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // For want of a connection the kernel offers a listener, and a closed socket seems to be root's.
  if (answer.body.id.idiag_dport != id.idiag_dport || answer.body.idiag_inode == 0) {
    return std::nullopt;
  }
  return answer.body.idiag_uid;
}

// Whether a user other than root could open this file for reading and writing.
bool may_read_and_write(uid_t user, const Descriptor& file) {
  struct stat facts{};
  if (fstat(file.get(), &facts) != 0) return false;
  if (facts.st_uid == user) return true;
  // With an access control list, the mode does not say what anyone else may do.
  if (fgetxattr(file.get(), "system.posix_acl_access", nullptr, 0) > 0) return false;
  const mode_t needed = is_in_group(user, facts.st_gid) ? S_IRGRP | S_IWGRP : S_IROTH | S_IWOTH;
  return (facts.st_mode & needed) == needed;
}

constexpr std::size_t max_name_bytes = 1024;  // and likewise a key

std::string reason(int error) { return std::generic_category().message(error); }

bool contains_range(std::uint64_t whole, std::uint64_t offset, std::uint64_t size) {
  return offset <= whole && size <= whole - offset;
}

// Zero for anything but a plain file.
std::uint64_t object_size(const Descriptor& file) {
  struct stat info{};
  if (fstat(file.get(), &info) != 0 || !S_ISREG(info.st_mode)) return 0;
  return static_cast<std::uint64_t>(info.st_size);
}

Descriptor open_object(const std::string& key, uid_t user) {
  const std::size_t start = key.find_first_not_of('/');
  if (start == std::string::npos || key.size() > max_name_bytes ||
      key.find_first_of(std::string_view("/\0", 2), start) != std::string::npos) {
    refuse("invalid shm key ", quoted_text(key), "; expected a name for shm_open, like '/input'");
  }
  Descriptor file(shm_open(key.c_str(), O_RDWR | O_NONBLOCK, 0));
  if (file.get() < 0) {
    const int error = errno;
    refuse("Unable to open shared memory region: ", quoted_text(key), ": ", reason(error),
           "; the client must create it in the server's /dev/shm, writable by the server's user");
  }
  if (user != geteuid() && !may_read_and_write(user, file)) {
    refuse("Unable to open shared memory region: ", quoted_text(key), ": the client, user ", user,
           ", may not read and write it");
  }
  return file;
}

}  // namespace

SharedRegion::SharedRegion(std::string name, std::string key, std::uint64_t offset,
                           std::uint64_t size, uid_t user)
    : name_(std::move(name)),
      key_(std::move(key)),
      offset_(offset),
      size_(size),
      file_(open_object(key_, user)) {
  const std::uint64_t whole = object_size(file_);
  if (size == 0 || !contains_range(whole, offset, size)) {
    refuse("failed to register shared memory region ", quoted_text(name_), ": invalid args: found ",
           size, " bytes at offset ", offset, "; expected at least 1, within the ", whole,
           " bytes of ", quoted_text(key_));
  }
}

void SharedRegion::check_range(std::uint64_t offset, std::uint64_t size) const {
  if (contains_range(size_, offset, size)) return;
  refuse("Invalid offset", offset >= size_ ? "" : " + byte size",
         " for shared memory region: ", quoted_text(name_), " has ", size_,
         " bytes, and the request names ", size, " at offset ", offset);
}

void SharedRegion::refuse_truncated() const {
  refuse("shared memory region ", quoted_text(name_), " was truncated: ", quoted_text(key_),
         " has ", object_size(file_), " bytes, and needs ", offset_ + size_);
}

// `move` is a `pread` or `pwrite`, given how much is done, how much is left and the file's offset.
template <typename Move>
void SharedRegion::transfer(std::uint64_t offset, std::uint64_t size, Move move) const {
  for (std::uint64_t done = 0; done < size;) {
    const ssize_t count = move(done, size - done, static_cast<off_t>(offset_ + offset + done));
    if (count > 0) {
      done += static_cast<std::uint64_t>(count);
    } else if (count == 0) {
      refuse_truncated();
    } else if (const int error = errno; error != EINTR) {
      refuse("cannot use shared memory region ", quoted_text(name_), ": ", reason(error));
    }
  }
}

void SharedRegion::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  check_range(offset, bytes.size());
  transfer(offset, bytes.size(), [&](std::size_t done, std::size_t left, off_t at) {
    return pread(file_.get(), bytes.data() + done, left, at);
  });
}

void SharedRegion::write(std::uint64_t offset, std::string_view bytes) const {
  check_range(offset, bytes.size());
  // `pwrite` would grow the object again.
  if (!contains_range(object_size(file_), offset_ + offset, bytes.size())) refuse_truncated();
  transfer(offset, bytes.size(), [&](std::size_t done, std::size_t left, off_t at) {
    return pwrite(file_.get(), bytes.data() + done, left, at);
  });
}

SharedRegions SharedRegions::for_client(SocketAddress client, SocketAddress server,
                                        bool trusts_unknown) const {
  SharedRegions regions = *this;
  regions.user_.reset();
  regions.client_ = std::move(client);
  regions.server_ = std::move(server);
  regions.trusts_unknown_ = trusts_unknown;
  return regions;
}

uid_t SharedRegions::user() const {
  if (!user_) {
    const std::optional<uid_t> found = user_of_connection(client_, server_);
    if (!found && !trusts_unknown_) {
      refuse(
          "shared memory is only for this host's users, and the kernel cannot tell which user "
          "made this connection; to trust every client, listen on 0.0.0.0 with "
          "--allow-client-shm=true");
    }
    user_ = found && *found != 0 ? *found : geteuid();
  }
  return *user_;
}

void SharedRegions::check_name(const std::string& name) const {
  if (name.empty() || name.size() > max_name_bytes) {
    refuse("a shared memory region needs a name of 1 to ", max_name_bytes, " bytes, got ",
           name.size());
  }
  if (own().contains(name)) {
    throw Error(Code::already_exists, text("shared memory region ", quoted_text(name),
                                           " already in manager; unregister it first"));
  }
  // Each region holds a descriptor, and connections and workers need some too.
  std::size_t count = 0;
  for (const auto& [owner, regions] : *by_user_) count += regions.size();
  if (std::cmp_greater_equal(count, sysconf(_SC_OPEN_MAX) / 2)) {
    throw Error(Code::unavailable,
                text(count,
                     " shared memory regions are registered, which is half of the "
                     "server's limit on open files; unregister some"));
  }
}

void SharedRegions::add(const std::string& name, std::string key, std::uint64_t offset,
                        std::uint64_t size) {
  check_name(name);
  own().emplace(name, std::make_shared<SharedRegion>(name, std::move(key), offset, size, user()));
}

void SharedRegions::add_cuda(const std::string& name, CudaMemory memory, std::uint64_t size) {
  check_name(name);
  own().emplace(name, std::make_shared<SharedRegion>(name, std::move(memory), size));
}

std::shared_ptr<const SharedRegion> SharedRegions::find(std::string_view name) const {
  const ByName& regions = own();
  const auto found = regions.find(name);
  if (found == regions.end()) {
    refuse("Unable to find shared memory region: ", quoted_text(name), "; register it first");
  }
  return found->second;
}

}  // namespace pyruntime
