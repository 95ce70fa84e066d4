// The fast path of HTTP parsing, for the usual read: exactly one whole HTTP/1.1 request with
// nothing unusual in it. pyruntime/frontends/http/reader.py tries it first, because httptools'
// callbacks into Python take a tenth of a small request's time.
//
// It never refuses a request. Whatever it does not recognise goes to httptools, and for whatever it
// does, it must give the result that httptools would. The `http` fuzz target compares the two.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace pyruntime {

struct SimpleHttpRequest {
  std::string_view method;
  std::string_view url;
  std::vector<std::pair<std::string, std::string_view>> headers;  // names are in lower case
  std::string_view body;
};

// Nothing, unless all of these hold:
// - It is a GET or POST of a path, and its head is printable ASCII.
// - No header is empty, repeated, or changes the framing or the connection, except Content-Length.
// - What follows the head is exactly the body that Content-Length announces.
std::optional<SimpleHttpRequest> parse_simple_http_request(std::string_view bytes);

}  // namespace pyruntime
