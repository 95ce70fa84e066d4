// RFC 4648's base64, for bytes that JSON cannot hold.
#pragma once

#include <string>
#include <string_view>

namespace pyruntime {

void append_base64(std::string& out, std::string_view bytes);

// Takes the URL-safe alphabet too, and needs no padding. Throws Error for anything else.
std::string decode_base64(std::string_view encoded);

}  // namespace pyruntime
