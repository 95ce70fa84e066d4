// Writes down what the HTTP parser makes of some bytes, for its tests and its fuzz target.
#pragma once

#include <string>
#include <string_view>

#include "base/text.h"
#include "frontend/http/request_parser.h"

namespace pyruntime::testing {

struct HttpTranscript {
  std::string requests;  // each as "METHOD URL|name=value|...|{body}\n"
  int status = 0;        // of the error that ended it
  std::string error;
  bool is_in_request = false;

  bool operator==(const HttpTranscript&) const = default;
};

// `next_size` says how many bytes each read has.
HttpTranscript transcribe_http(std::string_view bytes, std::size_t max_body_bytes, auto next_size) {
  using Event = HttpRequestParser::Event;
  HttpRequestParser parser(max_body_bytes);
  HttpTranscript found;
  while (!bytes.empty()) {
    const std::string own(bytes.substr(0, next_size()));  // so that a sanitizer sees an overrun
    bytes.remove_prefix(own.size());
    std::string_view read = own;
    for (Event event; (event = parser.next(read)) != Event::none;) {
      if (event == Event::error) {
        return {found.requests, parser.error().status, parser.error().message};
      }
      if (event == Event::body) found.requests += parser.body();
      if (event == Event::end) found.requests += "}\n";
      if (event != Event::head) continue;
      const HttpHead& head = parser.head();
      found.requests += text(head.method(), " ", head.url(), "|");
      head.for_each([&](auto name, auto value) { found.requests += text(name, "=", value, "|"); });
      found.requests +=
          text(head.keeps_alive ? "" : "last|", head.expects_continue ? "waits|" : "", "{");
    }
  }
  found.is_in_request = parser.is_in_request();
  return found;
}

inline HttpTranscript transcribe_http(std::string_view bytes, std::size_t max_body_bytes = 100) {
  return transcribe_http(bytes, max_body_bytes, [&] { return bytes.size(); });
}

}  // namespace pyruntime::testing
