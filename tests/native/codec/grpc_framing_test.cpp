#include "codec/grpc_framing.h"

#include <random>

#include "testing.h"

using namespace pyruntime;
using namespace std::chrono_literals;

TEST_CASE("grpc timeout is read in every unit") {
  REQUIRE(parse_grpc_timeout("2H") == 2h);
  REQUIRE(parse_grpc_timeout("2M") == 2min);
  REQUIRE(parse_grpc_timeout("2S") == 2s);
  REQUIRE(parse_grpc_timeout("2m") == 2ms);
  REQUIRE(parse_grpc_timeout("2u") == 2us);
  REQUIRE(parse_grpc_timeout("0n") == 0ns);
  REQUIRE(parse_grpc_timeout("99999999H") == Duration::max());
  for (const char* bad : {"", "S", "5", "-5S", "5s", "5 S", "1.5S"})
    REQUIRE(!parse_grpc_timeout(bad));
}

TEST_CASE("grpc message is whole and ends aligned however it is cut") {
  std::mt19937 random(1);
  Storage heap;
  MessageReader reader;
  for (std::size_t size = 0; size < 600; ++size) {
    std::string framed(grpc_prefix_bytes + size, '\0');
    for (char& byte : framed) byte = static_cast<char>(random());
    write_grpc_prefix(framed.data(), size, false);
    const std::string sent = framed + "next";

    std::string left_over;
    for (std::size_t at = 0, count = 0; at < sent.size(); at += count) {
      count = random() % 9;
      left_over += reader.read(std::string_view(sent).substr(at, count), heap);
    }
    const BufferRef message = reader.take();
    REQUIRE(message.view() == framed.substr(grpc_prefix_bytes));
    REQUIRE(reinterpret_cast<std::uintptr_t>(message.data() + size) % 16 == 0);
    REQUIRE(left_over == "next");
  }
}

TEST_CASE("grpc status text is cut between characters and fits a header") {
  std::string message = "a";
  for (int i = 0; i < 2000; ++i) message += "é";
  REQUIRE(shorten_status(message).ends_with("é..."));
  REQUIRE(percent_encode(" 5% é\n ") == "%205%25 %C3%A9%0A%20");
}

TEST_CASE("grpc reply encoding is one that the client lists") {
  REQUIRE(choose_encoding("identity, deflate, gzip") == "gzip");
  REQUIRE(choose_encoding("deflate,identity") == "deflate");
  for (const char* none : {"", "identity", "x-gzip,gzipped", ", ,"})
    REQUIRE(choose_encoding(none).empty());
}
