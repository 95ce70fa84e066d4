// What the protobuf and JSON codecs of an inference call have in common.
//
// The codecs do no I/O and keep no state, so any thread may run them on a heap Storage. They throw
// Error for a message that cannot be served. An encoder only reads its Response: it takes no lease.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/request.h"

namespace pyruntime {

// How the client wants its reply written.
struct ReplyFormat {
  // HTTP: the outputs whose bytes follow the JSON, rather than being printed in it.
  bool is_all_binary = false;
  std::vector<std::string> binary_outputs;
  // A stream: whether to send a final response that has nothing but its flag.
  bool wants_empty_final = false;
};

// Every string in it is UTF-8, and every input has a block to itself.
struct DecodedRequest {
  std::string model;    // empty from HTTP, where the path has it
  std::string version;  // likewise
  Request request;
  ReplyFormat format;
};

struct ReplyHeader {
  std::string_view model;
  std::int64_t version = 0;
  std::string_view id;
};

}  // namespace pyruntime
