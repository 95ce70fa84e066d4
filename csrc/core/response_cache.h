// The response cache, with least-recently-used eviction. The core consults it for each call to a
// model that has caching on, including a graph's steps.
//
// An entry's tensors are copies on the heap, so the cache holds no pool memory. A hit shares them,
// and since the entry still refers to them, no model may overwrite them.
#pragma once

#include <list>

#include "core/model.h"

namespace pyruntime {

// Everything in a request that can change the model's response. Two keys are equal only if every
// byte is. The hash just ends most comparisons early.
class CacheKey {
 public:
  // The key shares the request's tensors, which is cheap, and enough for a lookup.
  CacheKey(const Model& model, const Request& request);

  // Copies the tensors, so that the key can be stored while the model overwrites its inputs.
  void detach() {
    for (BufferRef& input : inputs_) input = Storage().copy(input.view());
  }

  const Model& model() const { return *model_; }
  std::size_t bytes() const;
  bool operator<(const CacheKey& other) const;

 private:
  const Model* model_;
  std::size_t hash_ = 0;
  std::string description_;
  std::vector<BufferRef> inputs_;
};

class ResponseCache {
 public:
  using Clock = Instant (*)();

  // `clock` only times the cache's own work, for the statistics.
  ResponseCache(std::size_t capacity, Clock clock) : capacity_(capacity), clock_(clock) {}

  // Looks up a validated call. After a miss, `finish` must follow. The call's model must stay alive
  // until `forget` is called with its name.
  std::optional<Response> find(const Call& call);
  // Stores the response of a call that missed, if it `is_complete`. A cancelled call's may not be.
  void finish(const Call& call, const Response& response, bool is_complete);
  // Drops the entries of every version of a model, and keeps its open calls from adding any.
  void forget(std::string_view model);

  std::size_t bytes() const { return bytes_; }
  std::size_t size() const { return entries_.size(); }

 private:
  using LruList = std::list<const CacheKey*>;  // the most recently used is first

  struct Entry {
    Tensors outputs;
    Parameters parameters;
    std::size_t bytes = 0;
    LruList::iterator lru_position;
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
  LruList lru_;
  std::unordered_map<CallId, Miss> misses_;
};

}  // namespace pyruntime
