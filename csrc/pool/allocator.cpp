#include "pool/allocator.h"

#include <algorithm>

namespace pyruntime {

void FreeList::add(Extent extent) {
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

std::optional<Extent> FreeList::take(std::size_t size) {
  const auto found = by_size_.lower_bound({size, 0});
  if (found == by_size_.end()) return std::nullopt;
  const Extent whole{found->second, found->first};
  erase(whole);
  insert({whole.offset + size, whole.size - size});
  return Extent{whole.offset, size};
}

Extent FreeList::take_last(std::size_t most) {
  const Extent whole{by_offset_.rbegin()->first, by_offset_.rbegin()->second};
  const std::size_t size = std::min(most, whole.size);
  erase(whole);
  insert({whole.offset, whole.size - size});
  return {whole.end() - size, size};
}

void FreeList::insert(Extent extent) {
  if (extent.size == 0) return;
  by_offset_.emplace(extent.offset, extent.size);
  by_size_.emplace(extent.size, extent.offset);
  bytes_ += extent.size;
}

void FreeList::erase(Extent extent) {
  by_offset_.erase(extent.offset);
  by_size_.erase({extent.size, extent.offset});
  bytes_ -= extent.size;
}

Allocator::Allocator(const Arena& arena, UsageTable& usage_table, Account account)
    : arena_(arena), usage_table_(usage_table), account_(account) {
  cold_.add({0, arena.size()});
}

std::optional<Extent> Allocator::allocate(std::size_t size) {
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

std::optional<Extent> Allocator::take_cold(std::size_t size) {
  const std::optional<Extent> extent = cold_.take(size);
  if (!extent || usage_table_.try_add(account_, size)) return extent;
  cold_.add(*extent);
  return std::nullopt;
}

void Allocator::free(Extent extent) {
  used_ -= extent.size;
  warm_.add(extent);
}

void Allocator::trim() {
  release_warm_pages(2 * (peak_ - used_));  // twice the need, for fragmentation
  peak_ = used_;
}

void Allocator::release_warm_pages(std::size_t keep) {
  while (warm_.bytes() > keep) {
    const Extent extent = warm_.take_last(warm_.bytes() - keep);
    arena_.punch(extent.offset, extent.size);
    cold_.add(extent);
  }
  usage_table_.set(account_, used_ + warm_.bytes());
}

}  // namespace pyruntime
