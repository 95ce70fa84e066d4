#include "frontend/http/request_parser.h"

#include <array>
#include <charconv>
#include <limits>
#include <utility>

#include "codec/request_rules.h"

namespace pyruntime {
namespace {

using Problem = HttpRequestParser::Problem;

constexpr std::size_t max_method_bytes = 32;
constexpr std::size_t max_chunk_line_bytes = 4096;
constexpr std::string_view line_end = "\r\n";

constexpr auto token_letters = [] {
  std::array<bool, 256> table{};
  for (const char letter :
       std::string_view("!#$%&'*+-.^_`|~0123456789"
                        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")) {
    table[static_cast<unsigned char>(letter)] = true;
  }
  return table;
}();

constexpr auto fits_token = [](unsigned char byte) { return token_letters[byte]; };
constexpr auto fits_url = [](unsigned char byte) { return byte > ' ' && byte <= '~'; };
constexpr auto fits_value = [](unsigned char byte) {
  return (byte >= ' ' && byte != 0x7F) || byte == '\t';
};

// Removes and returns the longest start of `rest` whose bytes all fit.
std::string_view take_while(std::string_view& rest, auto fits) {
  const std::string_view taken(rest.begin(), std::ranges::find_if_not(rest, fits));
  rest.remove_prefix(taken.size());
  return taken;
}

bool take_letter(std::string_view& rest, char letter) {
  if (!rest.starts_with(letter)) return false;
  rest.remove_prefix(1);
  return true;
}

// Digits alone. A number that overflows reads as the largest, which is past any limit.
std::optional<std::size_t> take_size(std::string_view& rest, int base) {
  std::size_t size = std::numeric_limits<std::size_t>::max();
  const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), size, base).ptr;
  if (end == rest.data()) return std::nullopt;
  rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
  return size;
}

bool take_quoted_string(std::string_view& rest) {
  if (!take_letter(rest, '"')) return false;
  while (!take_letter(rest, '"')) {
    take_letter(rest, '\\');
    if (rest.empty() || !fits_value(rest.front())) return false;
    rest.remove_prefix(1);
  }
  return true;
}

// Any number of `;name` and `;name=value`, with optional blanks around `;` and `=`.
bool are_chunk_extensions(std::string_view rest) {
  const auto skip_blanks = [&] { take_while(rest, [](char c) { return c == ' ' || c == '\t'; }); };
  const auto take_sign = [&](char sign) {
    if (!trimmed(rest).starts_with(sign)) return false;
    skip_blanks();
    rest.remove_prefix(1);
    skip_blanks();
    return true;
  };
  while (take_sign(';')) {
    if (take_while(rest, fits_token).empty()) return false;
    if (take_sign('=') && take_while(rest, fits_token).empty() && !take_quoted_string(rest)) {
      return false;
    }
  }
  return rest.empty();
}

template <typename... Parts>
[[noreturn, gnu::cold]] void refuse_syntax(const Parts&... parts) {
  throw Problem{400, text("the request is not valid HTTP/1.1: ", parts...)};
}

[[noreturn, gnu::cold]] void refuse_long_head() {
  throw Problem{431, text("the URL and headers are longer than the limit of ", max_http_head_bytes,
                          " bytes")};
}

[[noreturn, gnu::cold]] void refuse_long_body(std::string_view body, std::size_t limit) {
  throw Problem{413, text(body, " exceeds the maximum allowed input size of ", limit,
                          " bytes; use --http-max-input-size to increase the limit")};
}

}  // namespace

HttpHead::HttpHead(std::string_view method, std::string_view url)
    : method_size_(method.size()), url_size_(url.size()) {
  text_.reserve(512);
  fields_.reserve(12);
  text_.append(method).append(url);
}

void HttpHead::add(std::string_view name, std::string_view value) {
  fields_.push_back({text_.size(), name.size(), value.size()});
  text_.append(name).append(value);
}

std::optional<std::string_view> HttpHead::find(std::string_view name) const {
  for (auto field = fields_.rbegin(); field != fields_.rend(); ++field) {
    if (is_in_any_case(name_of(*field), name)) return value_of(*field);
  }
  return std::nullopt;
}

void HttpHead::remove(std::string_view name) {
  std::erase_if(fields_, [&](const Field& field) { return is_in_any_case(name_of(field), name); });
}

HttpRequestParser::Event HttpRequestParser::next(std::string_view& bytes) {
  if (state_ == State::failed) return Event::error;
  try {
    return step(bytes);
  } catch (Problem& problem) {
    error_ = std::move(problem);
    state_ = State::failed;
    return Event::error;
  }
}

HttpRequestParser::Event HttpRequestParser::step(std::string_view& bytes) {
  while (state_ != State::sized_body && state_ != State::chunk_data) {
    const std::optional<std::string_view> line = take_line(bytes);
    if (!line) return Event::none;
    const Event event = read_line(*line);
    line_.clear();
    if (event != Event::none) return event;
  }
  if (unread_ == 0) return read_line({});
  if (bytes.empty()) return Event::none;
  body_ = bytes.substr(0, unread_);
  bytes.remove_prefix(body_.size());
  unread_ -= body_.size();
  if (unread_ == 0 && state_ == State::chunk_data) state_ = State::chunk_end;
  return Event::body;
}

// A whole line, without its CRLF. What is checked before it is whole does not depend on the splits.
std::optional<std::string_view> HttpRequestParser::take_line(std::string_view& bytes) {
  if (bytes.empty()) return std::nullopt;
  // A TLS client, say, would otherwise wait in vain for an answer.
  if (state_ == State::request_line && line_.empty() && !fits_token(bytes.front()) &&
      bytes.front() != '\r') {
    refuse_syntax("it does not begin with a method");
  }
  const std::size_t end = bytes.find('\n');
  std::string_view line = bytes.substr(0, end == std::string_view::npos ? end : end + 1);
  bytes.remove_prefix(line.size());

  const std::size_t size = line_.size() + line.size();
  if (state_ == State::chunk_size || state_ == State::chunk_end) {
    if (size > max_chunk_line_bytes) refuse_syntax("a chunk's line does not end");
  } else if (size > head_bytes_left_ + max_method_bytes + sizeof("  HTTP/1.1\r\n")) {
    refuse_long_head();
  }
  if (end == std::string_view::npos || !line_.empty()) line = line_.append(line);
  if (end == std::string_view::npos) return std::nullopt;
  if (!line.ends_with(line_end)) refuse_syntax("a line ends with LF alone; expected CRLF");
  line.remove_suffix(line_end.size());
  return line;
}

HttpRequestParser::Event HttpRequestParser::read_line(std::string_view line) {
  if (state_ == State::request_line) {
    if (!line.empty()) read_request_line(line);  // old clients send a CRLF after a body
  } else if (state_ == State::chunk_size) {
    read_chunk_size(line);
  } else if (state_ == State::chunk_end) {
    if (!line.empty()) refuse_syntax("a chunk is longer than its size says");
    state_ = State::chunk_size;
  } else if (!line.empty()) {
    read_field(line);
  } else if (state_ == State::header) {
    end_head();
    return Event::head;
  } else {
    state_ = State::request_line;
    head_ = {};
    head_bytes_left_ = max_http_head_bytes;
    return Event::end;
  }
  return Event::none;
}

void HttpRequestParser::read_request_line(std::string_view line) {
  std::string_view rest = line;
  const std::string_view method = take_while(rest, fits_token);
  const std::string_view url = take_letter(rest, ' ') ? take_while(rest, fits_url) : "";
  if (!url.empty() && !rest.empty() && static_cast<unsigned char>(rest.front()) > 0x7F) {
    refuse_syntax("its URL is not ASCII after ", quoted_text(url), "; percent-encode it");
  }
  constexpr std::string_view version = " HTTP/1.";
  if (method.empty() || method.size() > max_method_bytes || url.empty() ||
      rest.size() != version.size() + 1 || !rest.starts_with(version) || rest.back() < '0' ||
      rest.back() > '9') {
    refuse_syntax("its first line is ", quoted_text(line), "; expected 'METHOD URL HTTP/1.1'");
  }
  head_ = HttpHead(method, url);
  head_.is_http_1_0 = rest.back() == '0';
  if (method == "CONNECT") throw Problem{405, "method 'CONNECT' is not allowed"};
  if (!url.starts_with('/') && url != "*" && url.find("://") == std::string_view::npos) {
    refuse_syntax("its URL is ", quoted_text(url), "; expected a path that begins with '/'");
  }
  count_in_head(url.size());
  framing_ = {};
  state_ = State::header;
}

// An error does not quote the line, which may hold a key.
void HttpRequestParser::read_field(std::string_view line) {
  count_in_head(line.size() + line_end.size());
  const std::string_view name = take_while(line, fits_token);
  if (name.empty()) refuse_syntax("a header's line does not begin with a name");
  if (!take_letter(line, ':')) refuse_syntax("expected ':' after the header ", quoted_text(name));
  if (!std::ranges::all_of(line, fits_value)) {
    refuse_syntax("the header ", quoted_text(name), " has a control character");
  }
  // A proxy that filters headers may let trailers pass, so they have no effect.
  if (state_ == State::trailer) return;
  head_.add(name, trimmed(line));
  read_framing(name, trimmed(line));
}

void HttpRequestParser::read_framing(std::string_view name, std::string_view value) {
  if (is_in_any_case(name, "content-length")) {
    if (std::exchange(framing_.has_length, true)) refuse_syntax("Content-Length is repeated");
    std::string_view rest = value;
    head_.body_size = take_size(rest, 10);
    if (!head_.body_size || !rest.empty()) {
      refuse_syntax("Content-Length is ", quoted_text(value), "; expected digits");
    }
  } else if (is_in_any_case(name, "host")) {
    if (std::exchange(framing_.has_host, true)) refuse_syntax("Host is repeated");
  } else if (is_in_any_case(name, "transfer-encoding")) {
    if (value.empty() || value.ends_with(',')) refuse_syntax("Transfer-Encoding lacks a coding");
    while (!value.empty()) {
      if (framing_.is_chunked) refuse_syntax("Transfer-Encoding goes on after 'chunked'");
      framing_.is_chunked = is_in_any_case(trimmed(take_until(value, ',')), "chunked");
      framing_.has_other_coding |= !framing_.is_chunked;
    }
  } else if (is_in_any_case(name, "connection")) {
    while (!value.empty()) {
      const std::string_view option = trimmed(take_until(value, ','));
      framing_.has_close |= is_in_any_case(option, "close");
      framing_.has_keep_alive |= is_in_any_case(option, "keep-alive");
    }
  } else if (is_in_any_case(name, "expect")) {
    head_.expects_continue = !head_.is_http_1_0 && is_in_any_case(value, "100-continue");
  }
}

void HttpRequestParser::end_head() {
  head_.keeps_alive = !framing_.has_close && (!head_.is_http_1_0 || framing_.has_keep_alive);
  if (!framing_.is_chunked && !framing_.has_other_coding) {
    unread_ = head_.body_size.value_or(0);
    if (unread_ > max_body_bytes_) {
      const bool is_exact = unread_ != std::numeric_limits<std::size_t>::max();
      refuse_long_body(is_exact ? text("the body of ", unread_, " bytes") : "the body",
                       max_body_bytes_);
    }
    state_ = State::sized_body;
    return;
  }
  if (framing_.has_length) refuse_syntax("it has both Content-Length and Transfer-Encoding");
  if (head_.is_http_1_0) refuse_syntax("HTTP/1.0 has no Transfer-Encoding");
  if (!framing_.is_chunked) refuse_syntax("Transfer-Encoding does not end with 'chunked'");
  if (framing_.has_other_coding) {
    throw Problem{501, "Transfer-Encoding can only be 'chunked'; compress with Content-Encoding"};
  }
  head_.body_size.reset();
  body_bytes_left_ = max_body_bytes_;
  state_ = State::chunk_size;
}

void HttpRequestParser::read_chunk_size(std::string_view line) {
  std::string_view rest = line;
  const std::optional<std::size_t> size = take_size(rest, 16);
  if (!size || !are_chunk_extensions(rest)) {
    refuse_syntax("a chunk begins with ", quoted_text(line), "; expected its size in hexadecimal");
  }
  if (*size > body_bytes_left_) refuse_long_body("the body", max_body_bytes_);
  body_bytes_left_ -= *size;
  unread_ = *size;
  state_ = *size == 0 ? State::trailer : State::chunk_data;
}

void HttpRequestParser::count_in_head(std::size_t bytes) {
  if (bytes > head_bytes_left_) refuse_long_head();
  head_bytes_left_ -= bytes;
}

}  // namespace pyruntime
