// The regions of POSIX and CUDA shared memory that clients have registered. Python's
// frontends/shared_memory.py adds and removes them, and InferContext reads and writes them.
//
// A client can truncate its object at any moment, and touching a mapping of it would then raise
// SIGBUS. So nothing here is mapped: bytes move by `pread` and `pwrite`. CUDA memory is only
// named here, and core/transfers.h moves its bytes.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/request.h"
#include "pool/buffer_ref.h"
#include "pool/os_handles.h"

namespace pyruntime {

inline constexpr std::string_view shared_memory_is_off =
    "client shared memory is disabled on this endpoint. It is on by default only where the "
    "endpoint listens on loopback; start the server with --allow-client-shm=true";

struct SocketAddress {
  std::string host;  // an IPv4 or IPv6 address
  std::uint16_t port = 0;
};

// A range of one object. Every method throws Error for what the client got wrong.
class SharedRegion {
 public:
  // `user` must be able to open the object too.
  SharedRegion(std::string name, std::string key, std::uint64_t offset, std::uint64_t size,
               uid_t user);
  SharedRegion(std::string name, CudaMemory memory, std::uint64_t size)
      : name_(std::move(name)),
        offset_(0),
        size_(size),
        cuda_(std::make_shared<CudaMemory>(std::move(memory))) {}

  // Null for POSIX shared memory, which alone can be read and written here.
  const std::shared_ptr<CudaMemory>& cuda() const { return cuda_; }
  const std::string& name() const { return name_; }
  const std::string& key() const { return key_; }
  std::uint64_t offset() const { return offset_; }
  std::uint64_t size() const { return size_; }

  // These offsets count from the start of the region. Any thread may call them.
  void check_range(std::uint64_t offset, std::uint64_t size) const;
  void read(std::uint64_t offset, std::span<std::byte> bytes) const;
  void write(std::uint64_t offset, std::string_view bytes) const;

 private:
  template <typename Move>
  void transfer(std::uint64_t offset, std::uint64_t size, Move move) const;
  [[noreturn]] void refuse_truncated() const;

  std::string name_;
  std::string key_;
  std::uint64_t offset_;
  std::uint64_t size_;
  Descriptor file_;
  std::shared_ptr<CudaMemory> cuda_;
};

// The regions of one of the host's users, by default the server's. No user reaches another's.
// A call under way keeps the regions that it names, even if they are removed meanwhile.
class SharedRegions {
 public:
  using ByName = std::map<std::string, std::shared_ptr<const SharedRegion>, std::less<>>;

  // The regions of the user behind a connection, who is looked up on first use. Root counts as the
  // server's user. So does an unknown user if `trusts_unknown`, who is otherwise refused.
  SharedRegions for_client(SocketAddress client, SocketAddress server, bool trusts_unknown) const;

  // These throw Error. The two kinds of region share their names.
  void check_name(const std::string& name) const;
  void add_cuda(const std::string& name, CudaMemory memory, std::uint64_t size);
  void add(const std::string& name, std::string key, std::uint64_t offset, std::uint64_t size);
  std::shared_ptr<const SharedRegion> find(std::string_view name) const;
  void remove(const std::string& name) {
    const auto removed = own().extract(name);
    if (removed && removed.mapped()->cuda()) removed.mapped()->cuda()->is_registered = false;
  }
  const ByName& by_name() const { return own(); }

 private:
  using ByUser = std::map<uid_t, ByName>;

  uid_t user() const;
  ByName& own() const { return (*by_user_)[user()]; }

  std::shared_ptr<ByUser> by_user_ = std::make_shared<ByUser>();
  SocketAddress client_;
  SocketAddress server_;
  bool trusts_unknown_ = true;
  mutable std::optional<uid_t> user_;
};

}  // namespace pyruntime
