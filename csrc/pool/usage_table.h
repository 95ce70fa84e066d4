// Enforces --pool-byte-size over all arenas together, with no lock and no message to the server.
// Each process's Allocator asks it before it uses fresh pages.
//
// The table is in shared memory. Each arena has one entry, its account, which only its owner
// writes. To grow, the owner first raises its own entry and then adds up all of them. If two race,
// at least one sees the other, so the total never stays above the limit. A process that dies midway
// blocks nobody: the server takes over its account.
//
// The same memory holds a further table, with its own limit, for pinned memory and for each GPU.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "pool/os_handles.h"

namespace pyruntime {

using Account = std::uint32_t;

class UsageTable {
 public:
  static constexpr Account accounts = 4096;
  static constexpr std::size_t devices = 64;

  explicit UsageTable(std::size_t limit)
      : memory_(std::make_shared<SharedMemory>("pyruntime-ledger", (2 + devices) * sizeof(Page))) {
    set_limit(limit);
  }
  explicit UsageTable(Descriptor file)
      : memory_(std::make_shared<SharedMemory>(std::move(file), Access::read_write)) {}

  UsageTable of_pinned() const { return {memory_, 1}; }
  UsageTable of_device(int device) const { return {memory_, 2 + static_cast<std::size_t>(device)}; }

  const Descriptor& file() const { return memory_->file(); }
  std::size_t limit() const { return page().limit; }
  void set_limit(std::size_t limit) { page().limit = limit; }
  std::size_t bytes_of(Account account) const { return page().bytes_by_account[account]; }
  void set(Account account, std::size_t bytes) { page().bytes_by_account[account] = bytes; }
  void add(Account account, std::size_t bytes) { set(account, bytes_of(account) + bytes); }
  void subtract(Account account, std::size_t bytes) { set(account, bytes_of(account) - bytes); }

  std::size_t total() const {
    std::size_t sum = 0;
    for (const auto& bytes : page().bytes_by_account) sum += bytes;
    return sum;
  }

  bool try_add(Account account, std::size_t bytes) {
    add(account, bytes);
    if (total() <= limit()) return true;
    subtract(account, bytes);
    return false;
  }

 private:
  struct Page {
    std::size_t limit;
    std::array<std::atomic<std::size_t>, accounts> bytes_by_account;
  };

  UsageTable(std::shared_ptr<SharedMemory> memory, std::size_t page)
      : memory_(std::move(memory)), page_(page) {}

  Page& page() const { return reinterpret_cast<Page*>(memory_->data())[page_]; }

  std::shared_ptr<SharedMemory> memory_;
  std::size_t page_ = 0;
};

}  // namespace pyruntime
