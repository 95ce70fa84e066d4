// Finds the model that a URL names. Routing is otherwise Python's: frontends/http/routing.py.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pyruntime {

struct ModelInUrl {
  std::string name;
  std::string version;  // empty for the latest
};

// Nothing unless it is /v2/models/NAME[/versions/VERSION]/infer, with or without a query.
std::optional<ModelInUrl> match_infer_url(std::string_view url);

// For a URL of any route, the model whose quota its request counts against. It may have no name.
ModelInUrl model_in_url(std::string_view url);

}  // namespace pyruntime
