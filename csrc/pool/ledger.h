// Bounds the memory of all arenas together, with no lock and no round trip.
//
// Each arena has an account in shared memory, which only its owner writes. To grow, the owner
// raises its own figure first and adds up all of them after. Of two that race, at least one sees
// the other, so the sum that stays never passes the limit. A process that dies midway blocks
// nobody: the server takes over its account.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "pool/system.h"

namespace pyruntime {

using Account = std::uint32_t;

class Ledger {
 public:
  static constexpr Account accounts = 4096;

  explicit Ledger(std::size_t limit) : memory_("pyruntime-ledger", sizeof(Page)) {
    page().limit = limit;
  }
  explicit Ledger(Descriptor file) : memory_(std::move(file), Access::read_write) {}

  const Descriptor& file() const { return memory_.file(); }
  std::size_t limit() const { return page().limit; }
  std::size_t balance(Account account) const { return page().balances[account]; }
  void set(Account account, std::size_t bytes) { page().balances[account] = bytes; }

  std::size_t total() const {
    std::size_t sum = 0;
    for (const auto& balance : page().balances) sum += balance;
    return sum;
  }

  bool try_add(Account account, std::size_t bytes) {
    const std::size_t before = balance(account);
    set(account, before + bytes);
    if (total() <= limit()) return true;
    set(account, before);
    return false;
  }

 private:
  struct Page {
    std::size_t limit;
    std::array<std::atomic<std::size_t>, accounts> balances;
  };

  Page& page() const { return *reinterpret_cast<Page*>(memory_.data()); }

  SharedMemory memory_;
};

}  // namespace pyruntime
