#include "wire/seldon_headers.h"

#include <random>

#include "wire/request_rules.h"

namespace pyruntime {
namespace {

constexpr std::string_view request_id_header = "x-request-id";

std::string new_request_id() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  constexpr std::string_view digits = "0123456789abcdef";
  std::string id(32, '0');
  std::uint64_t bits = 0;
  for (std::size_t index = 0; index < id.size(); ++index, bits >>= 4) {
    if (index % 16 == 0) bits = random();
    id[index] = digits[bits & 0xF];
  }
  return id;
}

}  // namespace

std::string_view model_named_by(std::string_view header) {
  for (const std::string_view kind : {".pipeline", ".model"}) {
    if (header.size() > kind.size() && header.ends_with(kind)) {
      return header.substr(0, header.size() - kind.size());
    }
  }
  return header;
}

std::string_view choose_model(std::string_view header, std::string_view model) {
  if (model.empty()) return model_named_by(header);
  if (!header.empty() && header != model && model_named_by(header) != model) {
    refuse("Seldon-Model is ", quoted_text(header), ", but the request is for ", quoted_text(model),
           "; name the same model in both");
  }
  return model;
}

std::string_view request_id_in(const Headers& headers) {
  std::string_view id;
  for (const auto& [name, value] : headers) {
    if (name == request_id_header) id = value;
  }
  return id;
}

void settle_pipeline_headers(Headers& headers) {
  const bool has_id = !request_id_in(headers).empty();
  std::erase_if(headers, [&](const auto& header) {
    return !header.first.starts_with("x-") || (!has_id && header.first == request_id_header);
  });
  if (!has_id) headers.emplace_back(request_id_header, new_request_id());
}

}  // namespace pyruntime
