// Answers that models have given, for requests that come again. The least recently used go first.
//
// An entry's tensors are copies on the heap, so the cache holds none of the pool. A hit shares
// them, and since the entry's leases keep them from being exclusive, nobody may write to them.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <unordered_map>

#include "core/cache_key.h"
#include "core/model.h"

namespace pyruntime {

class ResponseCache {
 public:
  using Clock = Instant (*)();

  // `clock` only times the cache's own work, for the statistics.
  ResponseCache(std::size_t capacity, Clock clock) : capacity_(capacity), clock_(clock) {}

  // For an admitted call, whose model must stay alive until `forget` has named it. Unless this
  // returns the answer, the cache awaits the call's `finish`.
  std::optional<Response> find(const Call& call);
  // A call that nobody waits for may have been cut short, so its response `is_whole` no more.
  void finish(const Call& call, const Response& response, bool is_whole);
  // Drops the answers of every version of a model, and any that is still being worked out.
  void forget(std::string_view model);

  std::size_t capacity() const { return capacity_; }
  std::size_t bytes() const { return bytes_; }
  std::size_t size() const { return entries_.size(); }

 private:
  using Ages = std::list<const CacheKey*>;  // the most recently used is first

  struct Entry {
    Tensors outputs;
    Parameters parameters;
    std::size_t bytes = 0;
    Ages::iterator age;
  };
  using Entries = std::map<CacheKey, Entry>;

  struct Miss {
    std::optional<CacheKey> key;  // nothing if the answer is not to be kept
    Duration lookup{};
  };

  void insert(CacheKey key, const Response& response);
  Entries::iterator erase(Entries::iterator entry);

  std::size_t capacity_;
  Clock clock_;
  std::size_t bytes_ = 0;
  Entries entries_;
  Ages ages_;
  std::unordered_map<CallId, Miss> misses_;
};

}  // namespace pyruntime
