// The headers that Seldon's clients send and expect. The HTTP and gRPC frontends use these to pick
// a request's model, and InferContext to give a pipeline's request its headers and id.
#pragma once

#include <sys/random.h>

#include <array>
#include <cerrno>
#include <string>
#include <string_view>

#include "codec/request_rules.h"
#include "core/request.h"

namespace pyruntime {

inline constexpr std::string_view request_id_header = "x-request-id";
inline constexpr std::string_view seldon_model_header = "seldon-model";
inline constexpr std::string_view server_id_header = "pyruntime-request-id";

// It is a secret, so it comes from the kernel: one system call for 256 of them.
inline std::string new_request_id() {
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

// A Seldon-Model header without its ".model" or ".pipeline".
inline std::string_view model_named_by(std::string_view header) {
  for (const std::string_view kind : {".pipeline", ".model"}) {
    if (header.size() > kind.size() && header.ends_with(kind)) {
      return header.substr(0, header.size() - kind.size());
    }
  }
  return header;
}

// `model`, which a path or a message names, or the header's if it is empty. Throws Error if they
// differ, because a proxy may have let the request in for either name.
inline std::string_view choose_model(std::string_view header, std::string_view model) {
  if (model.empty()) return model_named_by(header);
  if (!header.empty() && header != model && model_named_by(header) != model) {
    refuse("Seldon-Model is ", quoted_text(header), ", but the request is for ", quoted_text(model),
           "; name the same model in both");
  }
  return model;
}

// The last x-request-id, or nothing.
inline std::string_view request_id_in(const Headers& headers) {
  std::string_view id;
  for (const auto& [name, value] : headers) {
    if (name == request_id_header) id = value;
  }
  return id;
}

// Leaves those that a pipeline's steps see and its reply has: x-*, with an x-request-id. Returns
// the server's own id for the request, which is also that one if none came.
inline std::string prepare_pipeline_headers(Headers& headers) {
  const bool has_id = !request_id_in(headers).empty();
  std::erase_if(headers, [&](const auto& header) {
    return !header.first.starts_with("x-") || (!has_id && header.first == request_id_header);
  });
  std::string id = new_request_id();
  if (!has_id) headers.emplace_back(request_id_header, id);
  return id;
}

}  // namespace pyruntime
