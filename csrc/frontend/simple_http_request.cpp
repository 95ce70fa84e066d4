#include "frontend/simple_http_request.h"

#include <algorithm>

namespace pyruntime {
namespace {

constexpr std::size_t max_simple_headers = 32;

// Removes and returns the longest prefix whose characters all satisfy `is_allowed`.
std::string_view take_while(std::string_view& bytes, auto is_allowed) {
  const std::string_view taken(bytes.begin(), std::ranges::find_if_not(bytes, is_allowed));
  bytes.remove_prefix(taken.size());
  return taken;
}

bool skip_prefix(std::string_view& bytes, std::string_view prefix) {
  if (!bytes.starts_with(prefix)) return false;
  bytes.remove_prefix(prefix.size());
  return true;
}

constexpr auto is_upper = [](char c) { return c >= 'A' && c <= 'Z'; };
constexpr auto is_url_char = [](char c) { return c > ' ' && c <= '~' && c != '#'; };
constexpr auto is_value_char = [](char c) { return c >= ' ' && c <= '~'; };
constexpr auto is_name_char = [](char c) {
  return is_upper(c) || (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
};

bool needs_full_parser(std::string_view name, std::string_view value) {
  if (name == "connection") return value != "keep-alive" && value != "Keep-Alive";
  return name == "transfer-encoding" || name == "upgrade" || name == "expect" ||
         name == "proxy-connection";
}

}  // namespace

std::optional<SimpleHttpRequest> parse_simple_http_request(std::string_view bytes) {
  SimpleHttpRequest request;
  request.method = take_while(bytes, is_upper);
  if ((request.method != "GET" && request.method != "POST") || !skip_prefix(bytes, " ")) return {};
  request.url = take_while(bytes, is_url_char);
  if (!request.url.starts_with('/') || !skip_prefix(bytes, " HTTP/1.1\r\n")) return {};

  std::string_view content_length = "0";
  request.headers.reserve(max_simple_headers / 2);
  while (!skip_prefix(bytes, "\r\n")) {
    std::string name(take_while(bytes, is_name_char));
    for (char& c : name) c = is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
    if (name.empty() || !skip_prefix(bytes, ": ")) return {};
    const std::string_view value = take_while(bytes, is_value_char);
    if (value.empty() || value.front() == ' ' || !skip_prefix(bytes, "\r\n")) return {};
    const auto is_same = [&](const auto& header) { return header.first == name; };
    if (needs_full_parser(name, value) || request.headers.size() == max_simple_headers ||
        std::ranges::any_of(request.headers, is_same)) {
      return {};
    }
    if (name == std::string_view("content-length")) content_length = value;
    request.headers.emplace_back(std::move(name), value);
  }
  if (content_length != std::to_string(bytes.size())) return {};
  request.body = bytes;
  return request;
}

}  // namespace pyruntime
