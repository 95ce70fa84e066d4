// The inference requests and responses that the codecs decode and encode, whatever the protocol.
//
// The codecs do no I/O and keep no state, so any thread may run them on a heap Storage. They throw
// Error for a message that cannot be served. An encoder only reads its Response, and takes no
// reference to its buffers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/request.h"

namespace pyruntime {

// Where a tensor's bytes are, or go, in a region of shared memory that the client has registered.
struct SharedRange {
  std::string region;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct SharedInput {
  std::size_t index = 0;  // among the request's inputs
  SharedRange range;
};

struct SharedOutput {
  std::string name;
  SharedRange range;
};

struct ClassifiedOutput {
  std::string name;
  std::uint64_t classes = 0;
};

// How the client wants its reply written.
struct ReplyFormat {
  // HTTP: the outputs whose bytes follow the JSON, rather than being printed in it.
  bool is_all_binary = false;
  std::vector<std::string> binary_outputs;
  // A stream: whether to send a final response that has nothing but its flag.
  bool wants_empty_final = false;
  std::vector<SharedOutput> shared_outputs{};
  std::vector<ClassifiedOutput> classified_outputs{};

  bool is_shared(std::string_view output) const {
    return std::ranges::find(shared_outputs, output, &SharedOutput::name) != shared_outputs.end();
  }
};

// A client's request. Every string in it is UTF-8, and no two inputs share a buffer.
struct DecodedRequest {
  std::string model;    // empty from HTTP, where the path has it
  std::string version;  // likewise
  Request request;
  ReplyFormat format;
  // The InferContext completes these two, since a decoder knows neither regions nor models.
  std::vector<SharedInput> shared_inputs{};  // inputs whose bytes are still in shared memory
  bool is_raw = false;                       // the only input has bytes, but no name or shape
};

// A response from another server. Every string in it is UTF-8.
struct DecodedResponse {
  std::string model;
  std::string version;
  std::string id;
  Tensors outputs;
  Parameters parameters;
};

// A request to another server. It owns none of its parts.
struct OutgoingRequest {
  std::string_view model;    // not written in JSON, where the path has it
  std::string_view version;  // likewise
  std::string_view id;
  const Parameters& parameters;
  const Tensors& inputs;
  const std::vector<std::string>& outputs;
};

struct ReplyHeader {
  std::string_view model;
  std::int64_t version = 0;
  std::string_view id;
};

}  // namespace pyruntime
