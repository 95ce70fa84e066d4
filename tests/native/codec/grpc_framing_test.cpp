#include "codec/grpc_framing.h"

#include <random>

#include "check.h"

using namespace pyruntime;
using namespace std::chrono_literals;

TEST(grpc_timeout_is_read_in_every_unit) {
  CHECK(parse_grpc_timeout("2H") == 2h);
  CHECK(parse_grpc_timeout("2M") == 2min);
  CHECK(parse_grpc_timeout("2S") == 2s);
  CHECK(parse_grpc_timeout("2m") == 2ms);
  CHECK(parse_grpc_timeout("2u") == 2us);
  CHECK(parse_grpc_timeout("0n") == 0ns);
  CHECK(parse_grpc_timeout("99999999H") == Duration::max());
  for (const char* bad : {"", "S", "5", "-5S", "5s", "5 S", "1.5S"})
    CHECK(!parse_grpc_timeout(bad));
}

TEST(grpc_message_is_whole_and_ends_aligned_however_it_is_cut) {
  std::mt19937 random(1);
  Storage heap;
  MessageReader reader;
  for (std::size_t size = 0; size < 600; ++size) {
    std::string framed(grpc_prefix_bytes + size, '\0');
    for (char& byte : framed) byte = static_cast<char>(random());
    write_grpc_prefix(framed, false);
    const std::string sent = framed + "next";

    std::string left_over;
    for (std::size_t at = 0, count = 0; at < sent.size(); at += count) {
      count = random() % 9;
      left_over += reader.read(std::string_view(sent).substr(at, count), heap);
    }
    const BufferRef message = reader.take();
    CHECK(message.view() == framed.substr(grpc_prefix_bytes));
    CHECK(reinterpret_cast<std::uintptr_t>(message.data() + size) % 16 == 0);
    CHECK(left_over == "next");
  }
}

TEST(grpc_status_text_is_cut_between_characters_and_fits_a_header) {
  std::string message = "a";
  for (int i = 0; i < 2000; ++i) message += "é";
  CHECK(shorten_status(message).ends_with("é..."));
  CHECK(percent_encode(" 5% é\n ") == "%205%25 %C3%A9%0A%20");
}

TEST(grpc_reply_encoding_is_one_that_the_client_lists) {
  CHECK(choose_encoding("identity, deflate, gzip") == "gzip");
  CHECK(choose_encoding("deflate,identity") == "deflate");
  for (const char* none : {"", "identity", "x-gzip,gzipped", ", ,"})
    CHECK(choose_encoding(none).empty());
}
