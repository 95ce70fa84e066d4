// The headers that Seldon's clients send and expect. The HTTP and gRPC frontends use these to pick
// a request's model, and InferContext to give a pipeline's request its headers and id.
#pragma once

#include <string>
#include <string_view>

#include "core/request.h"

namespace pyruntime {

inline constexpr std::string_view seldon_model_header = "seldon-model";
inline constexpr std::string_view server_id_header = "pyruntime-request-id";

// A Seldon-Model header without its ".model" or ".pipeline".
std::string_view model_named_by(std::string_view header);

// `model`, which a path or a message names, or the header's if it is empty. Throws Error if they
// differ, because a proxy may have let the request in for either name.
std::string_view choose_model(std::string_view header, std::string_view model);

// The last x-request-id, or nothing.
std::string_view request_id_in(const Headers& headers);

// Leaves those that a pipeline's steps see and its reply has: x-*, with an x-request-id. Returns
// the server's own id for the request, which is also that one if none came.
std::string prepare_pipeline_headers(Headers& headers);

}  // namespace pyruntime
