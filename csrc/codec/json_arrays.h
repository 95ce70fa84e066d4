// Reads and prints long JSON arrays of numbers in pieces, on several threads (base/bulk_threads.h).
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/datatype.h"
#include "codec/json_reader.h"

namespace pyruntime {

// Reads a long array, flat or nested, of exactly as many elements as fill `out`. Anything else,
// mistakes included, is left unread.
bool try_read_long_array(JsonReader& reader, DataType type, std::span<std::byte> out);

// Appends the elements in `bytes`, with commas between them. Not for BYTES.
void put_json_numbers(std::string& out, DataType type, std::string_view bytes);

}  // namespace pyruntime
