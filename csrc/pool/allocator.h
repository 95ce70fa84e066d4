// Allocates whole pages from one arena. The process that owns the arena uses it, and keeps the
// allocator's records in private memory, so no other process can corrupt them.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "pool/arena.h"
#include "pool/usage_table.h"

namespace pyruntime {

struct Extent {
  std::size_t offset;
  std::size_t size;

  std::size_t end() const { return offset + size; }
};

// Free extents. Adjacent ones are merged.
class FreeList {
 public:
  void add(Extent extent);
  // Takes from the smallest extent that is large enough.
  std::optional<Extent> take(std::size_t size);
  // Up to `most` bytes from the end of the last extent. The list is not empty.
  Extent take_last(std::size_t most);
  std::size_t bytes() const { return bytes_; }
  std::size_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

 private:
  void insert(Extent extent);
  void erase(Extent extent);

  std::map<std::size_t, std::size_t> by_offset_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;
  std::size_t bytes_ = 0;
};

// Freed pages stay resident ("warm") and are reused first, because writing to fresh ("cold") pages
// is about five times slower.
class Allocator {
 public:
  Allocator(const Arena& arena, UsageTable& usage_table, Account account);

  // Nothing if the pool is full. `size` is not zero.
  std::optional<Extent> allocate(std::size_t size);
  void free(Extent extent);

  // Returns to the system the warm pages that were not needed since the last trim. So two trims in
  // a row return them all.
  void trim();

 private:
  std::optional<Extent> take_cold(std::size_t size);
  void release_warm_pages(std::size_t keep);

  const Arena& arena_;
  UsageTable& usage_table_;
  Account account_;
  FreeList warm_;
  FreeList cold_;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace pyruntime
