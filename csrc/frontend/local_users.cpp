#include "frontend/local_users.h"

#include <arpa/inet.h>
#include <grp.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <pwd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <climits>
#include <vector>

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

}  // namespace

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

bool may_read_and_write(uid_t user, const Descriptor& file) {
  struct stat facts{};
  if (fstat(file.get(), &facts) != 0) return false;
  if (facts.st_uid == user) return true;
  // With an access control list, the mode does not say what anyone else may do.
  if (fgetxattr(file.get(), "system.posix_acl_access", nullptr, 0) > 0) return false;
  const mode_t needed = is_in_group(user, facts.st_gid) ? S_IRGRP | S_IWGRP : S_IROTH | S_IWOTH;
  return (facts.st_mode & needed) == needed;
}

}  // namespace pyruntime
