#include "core/response_cache.h"

#include <tuple>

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

// `put` appends to a key's description. Each string and list starts with its length, so that no two
// requests read the same.
template <typename Plain>
void put(std::string& out, const Plain& value) {
  static_assert(std::is_scalar_v<Plain>);
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put(std::string& out, const std::string& string) {
  put(out, string.size());
  out += string;
}

template <typename Item>
void put(std::string& out, const std::vector<Item>& items) {
  put(out, items.size());
  for (const Item& item : items) put(out, item);
}

template <typename... Types>
void put(std::string& out, const std::variant<Types...>& value) {
  put(out, value.index());
  std::visit([&](const auto& one) { put(out, one); }, value);
}

// Clients send inputs, parameters and headers in any order.
template <typename Named>
std::vector<const Named*> by_name(const std::vector<Named>& items,
                                  std::string Named::* name = &Named::name) {
  std::vector<const Named*> sorted;
  sorted.reserve(items.size());
  for (const Named& item : items) sorted.push_back(&item);
  std::ranges::sort(sorted, [&](const Named* one, const Named* other) {
    return std::tie(one->*name, one) < std::tie(other->*name, other);
  });
  return sorted;
}

void put(std::string& out, const Parameters& parameters) {
  put(out, parameters.size());
  for (const Parameter* parameter : by_name(parameters)) {
    put(out, parameter->name);
    put(out, parameter->value);
  }
}

// A graph's step can read its caller's headers. Those that only identify the request are left out.
void put(std::string& out, const Headers& headers) {
  auto kept = by_name(headers, &Headers::value_type::first);
  std::erase_if(kept, [](const auto* header) {
    const std::string& name = header->first;
    return name == "x-request-id" || name == "traceparent" || name == "tracestate";
  });
  put(out, kept.size());
  for (const auto* header : kept) {
    put(out, header->first);
    put(out, header->second);
  }
}

}  // namespace

CacheKey::CacheKey(const Model& model, const Request& request) : model_(&model) {
  const Context& context = *request.context;
  const std::hash<std::string_view> hash;
  constexpr std::size_t mixer = 0x9E3779B97F4A7C15;
  put(description_, reinterpret_cast<std::uintptr_t>(model_));
  put(description_, request.outputs);
  put(description_, context.parameters);
  put(description_, context.headers);
  // An ensemble's response has parameters that say which sequence it belongs to.
  if (model.is_graph() && !model.signature().is_schemaless) {
    put(description_, context.sequence_id);
    put(description_, context.sequence_start);
    put(description_, context.sequence_end);
  }
  if (model.signature().is_schemaless) {  // such a model may read its inputs by position
    for (const Tensor& input : request.inputs) put(description_, input.name);
  }
  inputs_.reserve(request.inputs.size());
  for (const Tensor* input : by_name(request.inputs)) {
    put(description_, input->name);
    put(description_, input->type);
    put(description_, input->shape);
    put(description_, input->parameters);
    inputs_.push_back(input->data.share());
    hash_ = (hash_ ^ hash(input->data.view())) * mixer;
  }
  hash_ ^= hash(description_);
}

std::size_t CacheKey::bytes() const {
  std::size_t total = description_.capacity();
  for (const BufferRef& input : inputs_) total += sizeof input + input.size();
  return total;
}

bool CacheKey::operator<(const CacheKey& other) const {
  if (hash_ != other.hash_) return hash_ < other.hash_;
  if (description_ != other.description_) return description_ < other.description_;
  return std::ranges::lexicographical_compare(inputs_, other.inputs_, {}, &BufferRef::view,
                                              &BufferRef::view);
}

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
