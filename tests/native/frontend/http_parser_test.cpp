#include <random>

#include "frontend/http/arriving_body.h"
#include "frontend/http/url.h"
#include "http_transcript.h"
#include "testing.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

const std::string http_post = "POST / HTTP/1.1\r\n";
const std::string http_chunked = http_post + "Transfer-Encoding: chunked\r\n\r\n";

// Valid requests, and what the parser must make of them.
struct RandomRequests {
  explicit RandomRequests(unsigned seed) : random(seed) {
    for (std::size_t count = 1 + below(4); count != 0; --count) add_request();
  }

  std::size_t below(std::size_t limit) { return random() % limit; }
  std::string any_of(std::initializer_list<const char*> choices) {
    return choices.begin()[below(choices.size())];
  }
  std::string letters(std::string_view alphabet, std::size_t most) {
    std::string drawn(1 + below(most), ' ');
    for (char& letter : drawn) letter = alphabet[below(alphabet.size())];
    return drawn;
  }
  void add_header(const std::string& name, const std::string& value) {
    bytes += text(name, ":", any_of({"", " ", " \t"}), value, any_of({"", "", "\t "}), "\r\n");
    expected += text(name, "=", value, "|");
  }

  void add_request() {
    const std::string line = text(any_of({"GET", "POST", "M-X"}), " /", letters("a/%?:", 20));
    bytes += text(any_of({"", "", "\r\n"}), line, " HTTP/1.1\r\n");
    expected += line + "|";
    for (std::size_t count = below(4); count != 0; --count) {
      add_header(letters("aB-_9", 8), below(5) == 0 ? "" : letters("a:\"\xE9,", 30));
    }
    std::string body = below(4) == 0 ? "" : letters("0\r\nGET /", 60);
    const bool is_chunked = below(2) == 0;
    if (is_chunked) add_header(any_of({"Transfer-Encoding", "transfer-encoding"}), "Chunked");
    if (!is_chunked && !body.empty()) add_header("content-LENGTH", text("00", body.size()));
    expected += text("{", body, "}\n");
    bytes += "\r\n";
    if (!is_chunked) {
      bytes += body;
      return;
    }
    const auto extension = [&] { return any_of({"", "", ";a", " ; a = b;c=\"\\\";\""}); };
    while (!body.empty()) {
      const std::string chunk = body.substr(0, 1 + below(15));
      body.erase(0, chunk.size());
      bytes += text(std::string(1, "0123456789aBcDeF"[chunk.size()]), extension(), "\r\n", chunk,
                    "\r\n");
    }
    bytes += text("0", extension(), "\r\n", any_of({"", "Content-Length: 5\r\n"}), "\r\n");
  }

  HttpTranscript in_pieces() {
    const std::size_t most = 1 + below(40);
    return transcribe_http(bytes, 100, [&] { return 1 + below(most); });
  }

  std::mt19937 random;
  std::string bytes;
  std::string expected;
};

}  // namespace

TEST_CASE("valid HTTP requests are read as they were written however they are split") {
  for (unsigned seed = 0; seed < scaled(2000); ++seed) {
    INFO("seed ", seed);
    RandomRequests requests(seed);
    const HttpTranscript whole = transcribe_http(requests.bytes);
    REQUIRE(whole.error == "");
    REQUIRE(whole.requests == requests.expected);
    REQUIRE(!whole.is_in_request);
    REQUIRE(requests.in_pieces() == whole);
  }
}

TEST_CASE("damaged HTTP requests give one result however they are split") {
  for (unsigned seed = 0; seed < scaled(5000); ++seed) {
    INFO("seed ", seed);
    RandomRequests requests(seed);
    const std::string damage = requests.any_of(
        {"", "\r", "\n", "\r\n", " ", ":", "ffff", "\x7F", "Content-Length: 1\r\n", ";\""});
    requests.bytes.replace(requests.below(requests.bytes.size()), requests.below(3), damage);
    REQUIRE(requests.in_pieces() == transcribe_http(requests.bytes));
  }
}

TEST_CASE("HTTP that two parsers could read differently is refused") {
  using namespace std::string_literals;
  const std::pair<std::string, int> cases[] = {
      {"\x16\x03\x01", 400},
      {"\nGET / HTTP/1.1\r\n\r\n", 400},
      {"GET / HTTP/1.1\n\n", 400},
      {"GET  / HTTP/1.1\r\n\r\n", 400},
      {"GET\t/ HTTP/1.1\r\n\r\n", 400},
      {"GET / HTTP/1.1 \r\n\r\n", 400},
      {"GET /\xC3\xA9 HTTP/1.1\r\n\r\n", 400},
      {"GET a HTTP/1.1\r\n\r\n", 400},
      {"GET /\r\n\r\n", 400},
      {"PRI * HTTP/2.0\r\n\r\n", 400},
      {"CONNECT a:1 HTTP/1.1\r\n\r\n", 405},
      {http_post + "A: b\nC: d\r\n\r\n", 400},
      {http_post + "A: b\rC: d\r\n\r\n", 400},
      {http_post + "A: b\0\r\n\r\n"s, 400},
      {http_post + "A: b\r\n c\r\n\r\n", 400},
      {http_post + " A: b\r\n\r\n", 400},
      {http_post + "A : b\r\n\r\n", 400},
      {http_post + ": b\r\n\r\n", 400},
      {http_post + "A: b\r\n\n", 400},
      {http_post + "Host: a\r\nhost: a\r\n\r\n", 400},
      {http_post + "Content-Length: 1\r\nContent-Length: 1\r\n\r\n", 400},
      {http_post + "Content-Length: 1, 1\r\n\r\n", 400},
      {http_post + "Content-Length: +1\r\n\r\n", 400},
      {http_post + "Content-Length: -0\r\n\r\n", 400},
      {http_post + "Content-Length: 0x1\r\n\r\n", 400},
      {http_post + "Content-Length:\r\n\r\n", 400},
      {http_post + "Content-Length: 101\r\n\r\n", 413},
      {http_post + "Content-Length: 18446744073709551617\r\n\r\n", 413},
      {http_post + "Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n", 400},
      {http_post + "Transfer-Encoding: chunked\r\nContent-Length: 0\r\n\r\n", 400},
      {http_post + "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n", 400},
      {http_post + "Transfer-Encoding: chunked, identity\r\n\r\n", 400},
      {http_post + "Transfer-Encoding: chunked,\r\n\r\n", 400},
      {http_post + "Transfer-Encoding: xchunked\r\n\r\n", 400},
      {http_post + "Transfer-Encoding:\r\n\r\n", 400},
      {http_post + "Transfer-Encoding: gzip, chunked\r\n\r\n", 501},
      {"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", 400},
      {http_chunked + "\r\n", 400},
      {http_chunked + "1\na\r\n", 400},
      {http_chunked + " 1\r\n", 400},
      {http_chunked + "1 \r\n", 400},
      {http_chunked + "0x1\r\n", 400},
      {http_chunked + "1;\r\n", 400},
      {http_chunked + "1;a=\r\n", 400},
      {http_chunked + "1;a\rb\r\n", 400},
      {http_chunked + "1;a=\"b\r\n", 400},
      {http_chunked + "1;a=\"b\n\"\r\n", 400},
      {http_chunked + "1;" + std::string(5000, 'a'), 400},
      {http_chunked + "1\r\nab\r\n", 400},
      {http_chunked + "1\r\na\n", 400},
      {http_chunked + "10000000000000001\r\n", 413},
      {http_chunked + "1\r\na\r\n64\r\n", 413},
      {http_chunked + "0\r\nGET / HTTP/1.1\r\n\r\n", 400},
      {http_chunked + "0\r\nA: " + std::string(max_http_head_bytes, 'a') + "\r\n", 431},
  };
  for (const auto& [bytes, status] : cases) {
    INFO(bytes.substr(0, 100));
    const HttpTranscript whole = transcribe_http(bytes);
    CHECK(whole.status == status);
    CHECK(whole.requests.find('}') == std::string::npos);
    CHECK(transcribe_http(bytes, 100, [] { return 1; }) == whole);
  }
}

TEST_CASE("the HTTP version and Connection say whether another request may follow") {
  const auto flags = [](std::string_view version, std::string_view header) {
    const std::string found =
        transcribe_http(text("GET / HTTP/", version, "\r\n", header, "\r\n\r\n")).requests;
    return found.substr(found.find('|', found.find('=')));
  };
  CHECK(flags("1.1", "Connection: upgrade") == "|{}\n");
  CHECK(flags("1.1", "Connection: keep-alive , Close") == "|last|{}\n");
  CHECK(flags("1.0", "Connection: Keep-Alive") == "|{}\n");
  CHECK(flags("1.1", "Expect: 100-Continue") == "|waits|{}\n");
  CHECK(flags("1.0", "Expect: 100-continue") == "|last|{}\n");
}

TEST_CASE("a URL names its model") {
  const auto inferred = [](std::string_view url) {
    const std::optional<ModelInUrl> model = match_infer_url(url);
    return model ? text(model->name, "@", model->version) : "none";
  };
  CHECK(inferred("/v2/models/a%20b%2/infer?c/d") == "a b%2@");
  CHECK(inferred("/v2/models/versions/versions/%31/infer") == "versions@1");
  for (const char* url :
       {"/v2/models//infer", "/v2/models/a/infer/", "/v2/models/a/versions//infer",
        "/v2/models/a/b/infer", "/v2/models/a?/infer", "/v2/models/a/generate"}) {
    CHECK(inferred(url) == "none");
  }
  CHECK(model_in_url("http://a/v1/models/b/versions/2:predict").version == "2");
  CHECK(model_in_url("/v2/pipelines/b/infer").name == "b");
  CHECK(model_in_url("/invocations?/models/b").name == "");
}

TEST_CASE("a body of unknown size is joined into what was sent") {
  Storage heap;
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    ArrivingBody body(std::nullopt, heap);
    std::string sent;
    for (unsigned count = 0; count < seed; ++count) {
      const std::string chunk(random() % 100'000, static_cast<char>(random()));
      body.append(chunk, heap);
      sent += chunk;
    }
    while (!body.is_joined()) body.join_piece(heap);
    REQUIRE((body.take().view() == sent));
  }
}
