#include "frontend/http/reply.h"

#include <array>
#include <charconv>
#include <cstdint>

#include "base/utf8.h"
#include "codec/json_writer.h"
#include "frontend/http/request_parser.h"

namespace pyruntime {
namespace {

constexpr std::size_t min_deflated_bytes = 1024;

// Each byte that is not part of a UTF-8 character becomes the like of \xff.
std::string as_utf8(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string out;
  while (!bytes.empty()) {
    const auto lead = static_cast<unsigned char>(bytes.front());
    const std::string_view letter = bytes.substr(0, std::max(1, std::countl_one(lead)));
    const bool is_valid = is_utf8(letter);
    if (is_valid) out += letter;
    if (!is_valid) out += {'\\', 'x', digits[lead >> 4], digits[lead & 0xF]};
    bytes.remove_prefix(is_valid ? letter.size() : 1);
  }
  return out;
}

constexpr auto crc_table = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ ((crc & 1) != 0 ? 0xEDB88320 : 0);
    table[byte] = crc;
  }
  return table;
}();

std::uint32_t gzip_checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ crc_table[(crc ^ byte) & 0xFF];
  return ~crc;
}

// Adler-32. The sums of a short body cannot overflow.
std::uint32_t zlib_checksum(std::string_view bytes) {
  std::uint32_t low = 1;
  std::uint32_t high = 0;
  for (const unsigned char byte : bytes) {
    low += byte;
    high += low;
  }
  return high % 65521 << 16 | low % 65521;
}

void put_little_endian(std::string& out, std::size_t number, int bytes) {
  for (int index = 0; index < bytes; ++index) out += static_cast<char>(number >> (8 * index));
}

}  // namespace

int http_status(Code code) {
  switch (code) {
    case Code::ok:
      return 200;
    case Code::unknown:
    case Code::invalid_argument:
    case Code::already_exists:
    case Code::cancelled:
    case Code::step_failed:
      return 400;
    case Code::not_found:
      return 404;
    case Code::internal:
      return 500;
    case Code::unsupported:
      return 501;
    case Code::unavailable:
      return 503;
    case Code::deadline_exceeded:
      return 504;
  }
  return 500;
}

HttpReply error_reply(int status, std::string_view message) {
  HttpReply reply{status, std::string(json_content_type), R"({"error":)"};
  put_json(reply.body, as_utf8(message));
  reply.body += '}';
  return reply;
}

std::string_view preferred_coding(std::string_view accept_encoding) {
  std::string_view best;
  double best_weight = 0;
  while (!accept_encoding.empty()) {
    std::string_view quality = take_until(accept_encoding, ',');
    const std::string_view name = trimmed(take_until(quality, ';'));
    quality = trimmed(quality);
    if (is_in_any_case(quality.substr(0, 2), "q=")) quality.remove_prefix(2);
    double weight = 1;
    const char* end = quality.data() + quality.size();
    if (!quality.empty() && std::from_chars(quality.data(), end, weight).ptr != end) continue;
    for (const std::string_view known : {"gzip", "deflate", "identity"}) {
      if (weight > best_weight && is_in_any_case(name, known)) {
        best = known;
        best_weight = weight;
      }
    }
  }
  return best == "identity" ? "" : best;
}

// One stored block (RFC 1951), inside the header and trailer of gzip (RFC 1952) or zlib (RFC 1950).
void code_if_short(HttpReply& reply) {
  using namespace std::string_view_literals;
  const std::string& body = reply.body;
  if (reply.coding.empty() || body.size() >= min_deflated_bytes) return;
  const bool is_gzip = reply.coding == "gzip";
  std::string coded(is_gzip ? "\x1F\x8B\x08\0\0\0\0\0\0\x03"sv : "\x78\x01"sv);
  coded += '\x01';  // the last block, and stored
  put_little_endian(coded, body.size(), 2);
  put_little_endian(coded, ~body.size(), 2);
  coded += body;
  if (is_gzip) {
    put_little_endian(coded, gzip_checksum(body), 4);
    put_little_endian(coded, body.size(), 4);
  } else {
    put_little_endian(coded, __builtin_bswap32(zlib_checksum(body)), 4);
  }
  reply.body = std::move(coded);
  reply.headers.append("Content-Encoding: ").append(std::exchange(reply.coding, {})).append("\r\n");
}

}  // namespace pyruntime
