#include "core/response_cache.h"

#include <utility>

namespace pyruntime {
namespace {

// What the containers and the allocator take, about, so that tiny entries are bounded too.
constexpr std::size_t entry_overhead = 320;
constexpr std::size_t tensor_overhead = 256;

std::size_t bytes_of(const Response& response) {
  std::size_t total = weight(response.parameters);
  for (const Tensor& output : response.outputs) {
    total += tensor_overhead + output.name.size() + output.data.size() + weight(output.parameters);
  }
  return total;
}

}  // namespace

std::optional<Response> ResponseCache::find(const Call& call) {
  // The answer within a sequence depends on what came before.
  if (call.request.context->sequence_id != SequenceId{}) return std::nullopt;

  const Instant began = clock_();
  CacheKey key(*call.model, call.request);
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    Miss& miss = misses_[call.id];
    if (key.bytes() < capacity_) miss.key.emplace(std::move(key)).detach();
    miss.lookup = clock_() - began;
    return std::nullopt;
  }
  const Entry& entry = found->second;
  lru_.splice(lru_.begin(), lru_, entry.lru_position);
  Response response{.outputs = share_all(entry.outputs), .parameters = entry.parameters};
  call.model->statistics().add_cache_hit(clock_() - began, call.arrived);
  return response;
}

void ResponseCache::finish(const Call& call, const Response& response, bool is_complete) {
  auto node = misses_.extract(call.id);
  if (!node || !response.status.ok()) return;
  Miss& miss = node.mapped();
  const Instant began = clock_();
  if (miss.key && is_complete) insert(std::move(*miss.key), response);
  call.model->statistics().cache_miss.observe(miss.lookup + (clock_() - began), began);
}

void ResponseCache::insert(CacheKey key, const Response& response) {
  const std::size_t bytes = entry_overhead + key.bytes() + bytes_of(response);
  if (bytes > capacity_ || entries_.contains(key)) return;
  while (bytes > capacity_ - bytes_) erase(entries_.find(*lru_.back()));

  Entry entry{share_all(response.outputs), response.parameters, bytes, {}};
  for (Tensor& output : entry.outputs) output.data = Storage().copy(output.data.view());
  const auto added = entries_.emplace(std::move(key), std::move(entry)).first;
  added->second.lru_position = lru_.insert(lru_.begin(), &added->first);
  bytes_ += bytes;
}

ResponseCache::Entries::iterator ResponseCache::erase(Entries::iterator entry) {
  bytes_ -= entry->second.bytes;
  lru_.erase(entry->second.lru_position);
  return entries_.erase(entry);
}

void ResponseCache::forget(std::string_view model) {
  const auto is_stale = [&](const CacheKey& key) { return key.model().name() == model; };
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = is_stale(entry->first) ? erase(entry) : std::next(entry);
  }
  for (auto& [call, miss] : misses_) {
    if (miss.key && is_stale(*miss.key)) miss.key.reset();
  }
}

}  // namespace pyruntime
