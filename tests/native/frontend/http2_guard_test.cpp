#include "frontend/grpc/http2_guard.h"

#include <algorithm>
#include <random>
#include <string>

#include "testing.h"

using namespace pyruntime;
using namespace std::chrono_literals;
using Verdict = Http2Guard::Verdict;

namespace {

constexpr char data = 0;
constexpr char headers = 1;
constexpr char reset = 3;
constexpr char continuation = 9;
constexpr Instant start{1h};

// Its payload would read as resets to a guard that lost its place.
std::string frame(char type, std::size_t size) {
  std::string bytes{static_cast<char>(size >> 16), static_cast<char>(size >> 8),
                    static_cast<char>(size), type};
  return bytes.append(5, '\0').append(size, reset);
}

std::string times(int count, const std::string& one) {
  std::string all;
  while (count-- > 0) all += one;
  return all;
}

Verdict verdict_on(const std::string& frames) {
  std::mt19937 random(1);
  const std::string sent = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frames;
  Http2Guard whole;
  whole.on_bytes(std::as_bytes(std::span(sent)), start);
  Http2Guard cut;
  for (auto rest = std::as_bytes(std::span(sent)); !rest.empty();) {
    const std::size_t size = std::min<std::size_t>(random() % 20, rest.size());
    cut.on_bytes(rest.first(size), start);
    rest = rest.subspan(size);
  }
  REQUIRE(cut.verdict() == whole.verdict());
  return whole.verdict();
}

}  // namespace

TEST_CASE("http2 header block has eight continuations at most") {
  const std::string longest = frame(headers, 3) + times(8, frame(continuation, 0));
  REQUIRE(verdict_on(longest + frame(data, 70'000) + longest) == Verdict::serve);
  REQUIRE(verdict_on(longest + frame(continuation, 0)) == Verdict::close);
}

TEST_CASE("http2 header block is refused by the size that its frames declare") {
  const std::string largest = frame(headers, Http2Guard::max_header_bytes);
  REQUIRE(verdict_on(largest + largest) == Verdict::serve);
  REQUIRE(verdict_on(largest + frame(continuation, 1).substr(0, 9)) == Verdict::close);
}

TEST_CASE("http2 burst of resets retires a connection and then closes it") {
  REQUIRE(verdict_on(times(1000, frame(reset, 4))) == Verdict::serve);
  REQUIRE(verdict_on(times(1001, frame(reset, 4))) == Verdict::retire);
  REQUIRE(verdict_on(times(10'000, frame(reset, 4))) == Verdict::retire);
  REQUIRE(verdict_on(times(10'001, frame(reset, 4))) == Verdict::close);
}

TEST_CASE("http2 steady resets never add up and quiet earns no more than one burst") {
  Http2Guard guard;
  for (int count = 0; count < 100'000; ++count) guard.on_reset(start + (count * 30ms));
  REQUIRE(guard.verdict() == Verdict::serve);
  for (int count = 0; count < 1001; ++count) guard.on_reset(start + 24h);
  REQUIRE(guard.verdict() == Verdict::retire);
}
