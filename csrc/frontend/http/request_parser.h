// Parses a connection's bytes into HTTP/1.1 requests (RFC 9112). It does no I/O, keeps no body, and
// gives the same result however the bytes are split.
//
// It repairs nothing, because a proxy in front might repair it differently, and so let one request
// hide in another. Its one leniency is that Host may be absent.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pyruntime {

// Of the URL, and the lines of the headers and trailers, together.
inline constexpr std::size_t max_http_head_bytes = 64 << 10;

constexpr char to_lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

inline std::string to_lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = to_lower(letter);
  return lower;
}

constexpr bool is_in_any_case(std::string_view text, std::string_view lower) {
  return std::ranges::equal(text, lower, [](char a, char b) { return to_lower(a) == b; });
}

// Without the spaces and tabs at either end.
constexpr std::string_view trimmed(std::string_view text) {
  while (text.starts_with(' ') || text.starts_with('\t')) text.remove_prefix(1);
  while (text.ends_with(' ') || text.ends_with('\t')) text.remove_suffix(1);
  return text;
}

// Removes and returns what comes before the first `separator`, or else all of `text`.
constexpr std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

// A request's line and headers.
class HttpHead {
 public:
  HttpHead() = default;
  HttpHead(std::string_view method, std::string_view url);

  std::string_view method() const { return part(0, method_size_); }
  std::string_view url() const { return part(method_size_, url_size_); }

  void add(std::string_view name, std::string_view value);
  // The last value of a header. These two take its name in lower case.
  std::optional<std::string_view> find(std::string_view name) const;
  void remove(std::string_view name);
  // Calls `visit` with each name, as the client wrote it, and its value.
  void for_each(auto visit) const {
    for (const Field& field : fields_) visit(name_of(field), value_of(field));
  }

  std::optional<std::size_t> body_size = 0;  // nothing if it comes in chunks
  bool is_http_1_0 = false;
  bool keeps_alive = true;
  bool expects_continue = false;  // the client may wait for "100 Continue" to send its body

 private:
  struct Field {
    std::size_t offset;
    std::size_t name_size;
    std::size_t value_size;
  };

  std::string_view part(std::size_t offset, std::size_t size) const {
    return {text_.data() + offset, size};
  }
  std::string_view name_of(const Field& field) const { return part(field.offset, field.name_size); }
  std::string_view value_of(const Field& field) const {
    return part(field.offset + field.name_size, field.value_size);
  }

  std::string text_;  // all the parts, end to end, so that a head takes two allocations
  std::vector<Field> fields_;
  std::size_t method_size_ = 0;
  std::size_t url_size_ = 0;
};

class HttpRequestParser {
 public:
  // Each request gives `head`, any number of `body`, and `end`.
  enum class Event : std::uint8_t {
    none,  // all the bytes have been taken
    head,
    body,
    end,
    error,  // where the next request begins is unknown, so this is the last event
  };
  struct Problem {
    int status = 0;
    std::string message;
  };

  explicit HttpRequestParser(std::size_t max_body_bytes) : max_body_bytes_(max_body_bytes) {}

  // Removes from `bytes` what the next event takes. Call it until that is `none` or `error`.
  Event next(std::string_view& bytes);

  // After the event of the same name. The head may be moved from, and `body` is part of `bytes`.
  // An error in a head leaves as much of it as had been read.
  HttpHead& head() { return head_; }
  std::string_view body() const { return body_; }
  const Problem& error() const { return error_; }

  // Whether part of a request has come, and not all of it.
  bool is_in_request() const {
    return state_ != State::request_line || !(line_.empty() || line_ == "\r");
  }

 private:
  enum class State : std::uint8_t {
    request_line,
    header,
    sized_body,
    chunk_size,
    chunk_data,
    chunk_end,
    trailer,
    failed,
  };
  // What the headers so far say of the body and the connection.
  struct Framing {
    bool has_host = false;
    bool has_length = false;
    bool is_chunked = false;
    bool has_other_coding = false;
    bool has_close = false;
    bool has_keep_alive = false;
  };

  // These throw Problem.
  Event step(std::string_view& bytes);
  std::optional<std::string_view> take_line(std::string_view& bytes);
  Event read_line(std::string_view line);
  void read_request_line(std::string_view line);
  void read_field(std::string_view line);
  void read_framing(std::string_view name, std::string_view value);
  void end_head();
  void read_chunk_size(std::string_view line);
  void count_in_head(std::size_t bytes);

  std::size_t max_body_bytes_;
  State state_ = State::request_line;
  std::string line_;  // its start, if it did not come in one piece
  HttpHead head_;
  Framing framing_;
  std::size_t head_bytes_left_ = max_http_head_bytes;
  std::size_t body_bytes_left_ = 0;  // that the limit allows to further chunks
  std::size_t unread_ = 0;           // of the body, or of the chunk
  std::string_view body_;
  Problem error_;
};

}  // namespace pyruntime
