// HTTP/1.1 requests, however they are cut into reads, and the URLs and headers that C++ interprets.
#include "../native/http_transcript.h"
#include "base/utf8.h"
#include "frontend/http/reply.h"
#include "frontend/http/url.h"
#include "target.h"

namespace pyruntime::testing {
namespace {

constexpr std::size_t http_body_limit = 200;

// The first head, which a reply may echo.
void check_http_head(std::string_view bytes) {
  HttpRequestParser parser(http_body_limit);
  if (parser.next(bytes) != HttpRequestParser::Event::head) return;
  const HttpHead& head = parser.head();
  REQUIRE(head.body_size.value_or(0) <= http_body_limit);
  head.for_each([](std::string_view name, std::string_view value) {
    REQUIRE(text(name, value).find_first_of("\r\n\0", 0, 3) == std::string::npos);
    const std::string_view coding = preferred_coding(value);
    REQUIRE((coding.empty() || coding == "gzip" || coding == "deflate"));
  });
  const ModelInUrl counted = model_in_url(head.url());
  const std::optional<ModelInUrl> served = match_infer_url(head.url());
  if (served && head.url().find(':') == std::string_view::npos) {
    REQUIRE(served->name == counted.name);
  }
}

bool run_http(std::string_view input) {
  Choices choices(input);
  const std::size_t read_size = 1 + choices.byte();
  const HttpTranscript whole = transcribe_http(choices.rest(), http_body_limit);
  REQUIRE(transcribe_http(choices.rest(), http_body_limit, [&] { return read_size; }) == whole);
  REQUIRE((whole.status == 0) == whole.error.empty());
  REQUIRE(is_utf8(error_reply(whole.status, whole.error).body));
  check_http_head(choices.rest());
  return whole.status == 0 && !whole.requests.empty();
}

Strings http_seeds() {
  const std::string head = "\1POST /v2/models/m%20n/versions/1/infer HTTP/1.1\r\nX-a: 1\r\n";
  return {head + "Accept-Encoding: gzip;q=0.5, deflate\r\nContent-Length: 2\r\n\r\n{}",
          head + "Transfer-Encoding: chunked\r\n\r\n2;a=\"b\"\r\n{}\r\n0\r\nT: 1\r\n\r\n",
          head + "Connection: upgrade\r\nUpgrade: h2c\r\nExpect: 100-continue\r\n\r\n",
          "\7GET http://a/v1/models/b:predict?c HTTP/1.1\r\n\r\n\r\nGET / HTTP/1.0\r\n\r\n"};
}

const bool has_http_target = add_fuzz_target(
    "http",
    {run_http,
     http_seeds,
     {"\r\n", "Content-Length: 3\r\n", "Transfer-Encoding: chunked\r\n", "0\r\n\r\n",
      "Connection: close\r\n", "Host: a\r\n", "CONNECT", "HTTP/1.0", "%ff", ";q=", "\\\""}});

}  // namespace
}  // namespace pyruntime::testing
