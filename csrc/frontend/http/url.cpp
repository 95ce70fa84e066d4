#include "frontend/http/url.h"

#include <charconv>

#include "frontend/http/request_parser.h"

namespace pyruntime {
namespace {

// A '%' that two hexadecimal digits do not follow stands for itself.
std::string percent_decoded(std::string_view encoded) {
  std::string decoded(encoded.substr(0, encoded.find('%')));
  for (std::size_t at = decoded.size(); at < encoded.size(); ++at) {
    unsigned char byte = 0;
    const char* digits = encoded.data() + at + 1;
    if (encoded[at] == '%' && at + 2 < encoded.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      at += 2;
    } else {
      decoded += encoded[at];
    }
  }
  return decoded;
}

bool take_prefix(std::string_view& rest, std::string_view prefix) {
  if (!rest.starts_with(prefix)) return false;
  rest.remove_prefix(prefix.size());
  return true;
}

}  // namespace

std::optional<ModelInUrl> match_infer_url(std::string_view url) {
  std::string_view path = take_until(url, '?');
  if (!take_prefix(path, "/v2/models/")) return std::nullopt;
  const std::string_view name = take_until(path, '/');
  const bool has_version = take_prefix(path, "versions/");
  const std::string_view version = has_version ? take_until(path, '/') : "";
  if (path != "infer" || name.empty() || (has_version && version.empty())) return std::nullopt;
  return ModelInUrl{percent_decoded(name), percent_decoded(version)};
}

ModelInUrl model_in_url(std::string_view url) {
  for (std::string_view path = take_until(url, '?'); !path.empty();) {
    const std::string_view segment = take_until(path, '/');
    if (segment != "models" && segment != "pipelines") continue;
    path = take_until(path, ':');
    ModelInUrl model{percent_decoded(take_until(path, '/')), {}};
    if (take_prefix(path, "versions/")) model.version = percent_decoded(take_until(path, '/'));
    return model;
  }
  return {};
}

}  // namespace pyruntime
