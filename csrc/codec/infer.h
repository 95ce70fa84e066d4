// The codecs of the inference protocols, and the requests and responses that they have in common.
//
// The codecs do no I/O and keep no state, so any thread may run them on a heap Storage. They throw
// Error for a message that cannot be served. An encoder only reads its Response, and takes no
// reference to its buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codec/spliced_bytes.h"
#include "core/request.h"
#include "core/signature.h"
#include "pool/buffer_ref.h"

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

  bool is_binary(std::string_view output) const {
    return is_all_binary || std::ranges::find(binary_outputs, output) != binary_outputs.end();
  }
  bool is_shared(std::string_view output) const {
    return std::ranges::find(shared_outputs, output, &SharedOutput::name) != shared_outputs.end();
  }
};

// Work that gives an input its bytes, for which room has been allocated. Any thread may do it.
struct InputFill {
  std::size_t cost = 0;       // it takes as long as copying this many bytes
  BufferRef source;           // what it reads, if that is a buffer
  std::function<void()> run;  // throws Error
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
  std::vector<InputFill> fills{};            // see `decode_infer_proto`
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
  bool is_binary = false;  // for JSON: whether to send and ask for binary tensors
};

struct ReplyHeader {
  std::string_view model;
  std::int64_t version = 0;
  std::string_view id;
};

// ---- V2 over HTTP: a JSON body, which binary tensors may follow (json_{de,en}code.cpp).

// `header_length` is the request's Inference-Header-Content-Length: the size of its JSON part. Zero
// makes it a raw binary request.
DecodedRequest decode_infer_json(std::string_view body, std::optional<std::size_t> header_length,
                                 Storage& storage);

// Appends the body, and returns the size of its JSON part if binary data follows that. It throws
// for an output that JSON cannot hold, and `out` is then unchanged.
std::optional<std::size_t> encode_infer_json(const ReplyHeader& header, const ReplyFormat& format,
                                             const Response& response, std::string& out);
// Only the JSON part, for a caller that sends the binary outputs' bytes itself, in their order.
void encode_infer_json_part(const ReplyHeader& header, const ReplyFormat& format,
                            const Response& response, std::string& out);

// The client's side of the same call. The encoder returns the size of the JSON part.
std::size_t encode_request_json(const OutgoingRequest& request, std::string& out);
DecodedResponse decode_response_json(std::string_view body,
                                     std::optional<std::size_t> header_length, Storage& storage);

// ---- V2 over gRPC, without a protobuf library's copies (proto_{de,en}code.cpp).

// Reads a ModelInferRequest. One large raw input stays in `message` if it is aligned for its type,
// as the last one is when the message ends on a 16-byte boundary. The rest are copied to `storage`.
// With `may_defer`, a large message's copies are left in `fills` for the caller to run.
DecodedRequest decode_infer_proto(BufferRef message, Storage& storage, bool may_defer = false);

// Appends a ModelInferResponse with raw_output_contents. If it throws, `out` is as it was.
void encode_infer_proto(const ReplyHeader& header, const Response& response, std::string& out);
// The same, with references to large outputs if `out` takes those. Only for the loop's thread.
void encode_infer_proto(const ReplyHeader& header, const Response& response, SplicedBytes& out);

// The client's side of the same call. The request has raw_input_contents.
void encode_request_proto(const OutgoingRequest& request, std::string& out);
DecodedResponse decode_response_proto(BufferRef message, Storage& storage);

// ---- HTTP's generate extension: one flat JSON object each way (generate_codec.cpp).

// A key that names one of the signature's inputs is that input, and any other is a parameter.
// For a schemaless model, arrays, objects and the top level's strings are inputs.
DecodedRequest decode_generate(std::string_view body, const Signature& signature, Storage& storage);

// Appends one line of JSON. It throws for an output that JSON cannot hold.
void encode_generate(const ReplyHeader& header, const Response& response, std::string& out);

// ---- The classification extension: an output's highest values, as text (classification.cpp).

// Turns `scores` into BYTES elements "value:index[:label]", at most `classes` for each row if it
// `has_rows`, or else for the whole of it. The lower index wins a tie, and NaN comes last. Throws
// Error for a tensor that is not numeric. `labels` may be null.
void classify(Tensor& scores, bool has_rows, std::uint64_t classes, const Labels* labels);

}  // namespace pyruntime
