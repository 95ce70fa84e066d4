// An HTTP reply before it is written, the usual form of an error, and the choice of a compression.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

inline constexpr std::string_view json_content_type = "Content-Type: application/json\r\n";

// Up to this size, copying a body costs less than a further write.
inline constexpr std::size_t max_copied_body_bytes = 32 << 10;

struct HttpReply {
  int status = 200;
  // Whole lines. The only text from a client that may go here is a header that has been parsed.
  std::string headers{};
  std::string body{};
  std::vector<BufferRef> tail{};  // the rest of the body, which is sent from where it lies
  std::string_view coding{};      // if set, `body` is all of it, and has yet to be compressed

  std::size_t body_size() const {
    std::size_t size = body.size();
    for (const BufferRef& part : tail) size += part.size();
    return size;
  }
};

int http_status(Code code);

inline Status no_memory() {
  return {Code::unavailable, "the server has no memory for this request"};
}

// The body is {"error": message}.
HttpReply error_reply(int status, std::string_view message);
inline HttpReply error_reply(const Status& status) {
  return error_reply(http_status(status.code), status.message);
}

// "gzip" or "deflate", whichever is the first with the highest weight. Empty for no compression.
std::string_view preferred_coding(std::string_view accept_encoding);

// Gives a reply its `coding` here if the body fits one packet anyway, and so is not worth zlib's
// time: both formats can hold bytes as they are.
void code_if_short(HttpReply& reply);

}  // namespace pyruntime
