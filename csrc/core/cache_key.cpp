#include "core/cache_key.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "core/model.h"

namespace pyruntime {
namespace {

// Each string and list starts with its length, so that no two requests read the same.
template <typename Plain>
void put(std::string& out, const Plain& value) {
  static_assert(std::is_scalar_v<Plain>);
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put(std::string& out, const std::string& string) {
  put(out, string.size());
  out += string;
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
    put(out, parameter->value.index());
    std::visit([&](const auto& value) { put(out, value); }, parameter->value);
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

template <typename Item>
void put_list(std::string& out, const std::vector<Item>& items) {
  put(out, items.size());
  for (const Item& item : items) put(out, item);
}

}  // namespace

CacheKey::CacheKey(const Model& model, const Request& request) : model_(&model) {
  const std::hash<std::string_view> hash;
  constexpr std::size_t mixer = 0x9E3779B97F4A7C15;
  put(description_, reinterpret_cast<std::uintptr_t>(model_));
  put_list(description_, request.outputs);
  put(description_, request.context->parameters);
  put(description_, request.context->headers);
  if (model.echoes_sequence()) {
    const Context& context = *request.context;
    put(description_, context.sequence_id.index());
    std::visit([&](const auto& id) { put(description_, id); }, context.sequence_id);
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
    put_list(description_, input->shape);
    put(description_, input->parameters);
    inputs_.push_back(input->data.share());
    hash_ = (hash_ ^ hash(input->data.view())) * mixer;
  }
  hash_ ^= hash(description_);
}

void CacheKey::detach() {
  for (BufferRef& input : inputs_) input = Storage().copy(input.view());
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

}  // namespace pyruntime
