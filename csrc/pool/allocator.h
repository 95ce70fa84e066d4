// Allocates whole pages from one arena. The process that owns the arena uses it, and keeps the
// allocator's records in private memory, so no other process can corrupt them.
#pragma once

#include <algorithm>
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
  void add(Extent extent) {
    if (const auto next = by_offset_.find(extent.end()); next != by_offset_.end()) {
      extent.size += next->second;
      erase({next->first, next->second});
    }
    if (const auto next = by_offset_.lower_bound(extent.offset); next != by_offset_.begin()) {
      const Extent before{std::prev(next)->first, std::prev(next)->second};
      if (before.end() == extent.offset) {
        erase(before);
        extent = {before.offset, before.size + extent.size};
      }
    }
    insert(extent);
  }

  // Takes from the smallest extent that is large enough.
  std::optional<Extent> take(std::size_t size) {
    const auto found = by_size_.lower_bound({size, 0});
    if (found == by_size_.end()) return std::nullopt;
    const Extent whole{found->second, found->first};
    erase(whole);
    insert({whole.offset + size, whole.size - size});
    return Extent{whole.offset, size};
  }

  // Up to `most` bytes from the end of the last extent. The list is not empty.
  Extent take_last(std::size_t most) {
    const Extent whole{by_offset_.rbegin()->first, by_offset_.rbegin()->second};
    const std::size_t size = std::min(most, whole.size);
    erase(whole);
    insert({whole.offset, whole.size - size});
    return {whole.end() - size, size};
  }

  std::size_t bytes() const { return bytes_; }
  std::size_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

 private:
  void insert(Extent extent) {
    if (extent.size == 0) return;
    by_offset_.emplace(extent.offset, extent.size);
    by_size_.emplace(extent.size, extent.offset);
    bytes_ += extent.size;
  }

  void erase(Extent extent) {
    by_offset_.erase(extent.offset);
    by_size_.erase({extent.size, extent.offset});
    bytes_ -= extent.size;
  }

  std::map<std::size_t, std::size_t> by_offset_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;
  std::size_t bytes_ = 0;
};

// Freed pages stay resident ("warm") and are reused first, because writing to fresh ("cold") pages
// is about five times slower.
class Allocator {
 public:
  Allocator(const Arena& arena, UsageTable& usage_table, Account account)
      : arena_(arena), usage_table_(usage_table), account_(account) {
    cold_.add({0, arena.size()});
  }

  // Nothing if the pool is full. `size` is not zero.
  std::optional<Extent> allocate(std::size_t size) {
    if (size > arena_.size()) return std::nullopt;
    size = round_up_to_pages(size);
    std::optional<Extent> extent = warm_.take(size);
    if (!extent) extent = take_cold(size);
    if (!extent && usage_table_.total() - warm_.bytes() + size <= usage_table_.limit()) {
      release_warm_pages(0);  // our own warm pages, in pieces too small, are what is in the way
      extent = take_cold(size);
    }
    if (!extent) return std::nullopt;
    used_ += size;
    peak_ = std::max(peak_, used_);
    return extent;
  }

  void free(Extent extent) {
    used_ -= extent.size;
    warm_.add(extent);
  }

  // Returns to the system the warm pages that were not needed since the last trim. So two trims in
  // a row return them all.
  void trim() {
    release_warm_pages(2 * (peak_ - used_));  // twice the need, for fragmentation
    peak_ = used_;
  }

 private:
  std::optional<Extent> take_cold(std::size_t size) {
    const std::optional<Extent> extent = cold_.take(size);
    if (!extent || usage_table_.try_add(account_, size)) return extent;
    cold_.add(*extent);
    return std::nullopt;
  }

  void release_warm_pages(std::size_t keep) {
    while (warm_.bytes() > keep) {
      const Extent extent = warm_.take_last(warm_.bytes() - keep);
      arena_.punch(extent.offset, extent.size);
      cold_.add(extent);
    }
    usage_table_.set(account_, used_ + warm_.bytes());
  }

  const Arena& arena_;
  UsageTable& usage_table_;
  Account account_;
  FreeList warm_;
  FreeList cold_;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace pyruntime
