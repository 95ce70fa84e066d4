#include "frontend/seldon_headers.h"

#include <sys/random.h>

#include <array>
#include <cerrno>

#include "codec/request_rules.h"

namespace pyruntime {
namespace {

constexpr std::string_view request_id_header = "x-request-id";

// It is a secret, so it comes from the kernel: one system call for 256 of them.
std::string new_request_id() {
  constexpr std::size_t id_bytes = 16;
  thread_local std::array<unsigned char, 256 * id_bytes> random;
  thread_local std::size_t left = 0;
  while (left < id_bytes) {
    const ssize_t count = getrandom(random.data(), random.size(), 0);
    invariant(count >= 0 || errno == EINTR);
    left = static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  }
  constexpr std::string_view digits = "0123456789abcdef";
  std::string id(2 * id_bytes, '0');
  for (std::size_t index = 0; index < id.size(); index += 2) {
    const unsigned char bits = random[--left];
    id[index] = digits[bits >> 4];
    id[index + 1] = digits[bits & 0xF];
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

std::string prepare_pipeline_headers(Headers& headers) {
  const bool has_id = !request_id_in(headers).empty();
  std::erase_if(headers, [&](const auto& header) {
    return !header.first.starts_with("x-") || (!has_id && header.first == request_id_header);
  });
  std::string id = new_request_id();
  if (!has_id) headers.emplace_back(request_id_header, id);
  return id;
}

}  // namespace pyruntime
