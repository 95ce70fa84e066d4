#include "codec/json_arrays.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "base/bulk_threads.h"
#include "codec/elements.h"
#include "codec/json_writer.h"

namespace pyruntime {
namespace {

// Below this many elements, waking a thread saves little. The loop's own arrays are all shorter.
constexpr std::size_t min_parallel_count = (64 << 10) + 1;
constexpr std::size_t read_piece_bytes = 64 << 10;
constexpr std::size_t max_readers = 8;  // more would only wait for the ArrayDivider
constexpr std::size_t printed_piece_count = 2048;

// A run of elements, with the brackets among them. It follows a comma, or the array's '['.
struct TextPiece {
  std::string_view text;  // the last piece's may go past the array, until it has been read
  std::size_t first = 0;  // the index of its first element
  std::size_t count = 0;
  bool is_last = false;
  // How deep its arrays nest, relative to its start: at the most, at the least before a comma, and
  // at its end.
  std::ptrdiff_t deepest = 0;
  std::ptrdiff_t shallowest = 0;
  std::ptrdiff_t depth = 0;
  bool is_read = false;
};

std::size_t count_commas(std::string_view text) {
  using Bytes = signed char __attribute__((vector_size(16)));
  constexpr std::size_t block = 128 * sizeof(Bytes);  // few enough that no byte's count overflows
  std::size_t commas = 0;
  for (; text.size() >= block; text.remove_prefix(block)) {
    Bytes negated{};
#pragma GCC unroll 8
    for (std::size_t offset = 0; offset < block; offset += sizeof(Bytes)) {
      Bytes bytes;
      std::memcpy(&bytes, text.data() + offset, sizeof bytes);
      negated += bytes == ',';
    }
    for (std::size_t lane = 0; lane < sizeof(Bytes); ++lane) {
      commas += static_cast<std::size_t>(-negated[lane]);
    }
  }
  return commas + static_cast<std::size_t>(std::ranges::count(text, ','));
}

// Hands out an array's pieces to the threads that read it. Commas tell where the elements of each
// go, and a thread that has counted them has the text in its cache.
class ArrayDivider {
 public:
  ArrayDivider(std::string_view text, std::size_t count) : rest_(text), count_(count) {}

  // Null once there is none.
  TextPiece* next() {
    const std::lock_guard lock(mutex_);
    if (taken_ == count_ || rest_.empty()) return nullptr;
    const std::string_view text = rest_.substr(0, rest_.find(',', read_piece_bytes));
    rest_.remove_prefix(std::min(text.size() + 1, rest_.size()));
    const std::size_t count = std::min(count_commas(text) + 1, count_ - taken_);
    taken_ += count;
    return &pieces_.emplace_back(TextPiece{text, taken_ - count, count, taken_ == count_});
  }

  // Once all have been read: where the array ends, or null unless they make one whole array.
  const char* end() const {
    std::ptrdiff_t depth = 1;
    for (const TextPiece& piece : pieces_) {
      if (!piece.is_read || depth + piece.shallowest < 1 ||
          std::cmp_greater(depth + piece.deepest, JsonReader::max_depth)) {
        return nullptr;
      }
      depth += piece.depth;
    }
    if (taken_ != count_ || depth != 0) return nullptr;
    return pieces_.back().text.data() + pieces_.back().text.size();
  }

 private:
  std::mutex mutex_;
  std::string_view rest_;
  std::size_t count_;
  std::size_t taken_ = 0;
  std::deque<TextPiece> pieces_;
};

template <typename T>
[[gnu::flatten]] TextPiece read_piece(TextPiece piece, T* elements) {
  JsonReader reader(piece.text);
  T* const last = elements + piece.first + piece.count - 1;
  for (T* out = elements + piece.first;; ++out) {
    while (reader.try_symbol('[')) piece.deepest = std::max(piece.deepest, ++piece.depth);
    if (!reader.try_read(*out)) return piece;
    if (out == last) break;
    if (reader.try_symbol(',')) continue;
    while (reader.try_symbol(']')) piece.shallowest = std::min(piece.shallowest, --piece.depth);
    if (!reader.try_symbol(',')) return piece;
  }
  while (reader.try_symbol(']')) --piece.depth;
  if (!piece.is_last) piece.shallowest = std::min(piece.shallowest, piece.depth);
  piece.is_read = piece.is_last || reader.remaining() == 0;
  piece.text = piece.text.substr(0, reader.offset());
  return piece;
}

template <typename T>
char* print_elements(char* out, std::string_view bytes) {
  const std::size_t count = bytes.size() / sizeof(T);
  if constexpr (std::is_integral_v<T>) {
    for (std::size_t index = 0; index < count; ++index) {
      out = print_json(out, element_at<T>(bytes, index));
      *out++ = ',';
    }
  } else {
    // Each stage is a chain of multiplications, and a processor overlaps several numbers' chains
    // only if they are short. So a few numbers go through each stage together.
    constexpr std::size_t together = 32;
    for (std::size_t first = 0; first < count; first += together) {
      const std::size_t size = std::min(together, count - first);
      const auto number = [&](std::size_t i) -> double {
        return widened(element_at<T>(bytes, first + i));
      };
      std::array<decimal::Decimal, together> decimals;  // NOLINT(*-member-init)
      std::array<decimal::Digits, together> digits;     // NOLINT(*-member-init)
      for (std::size_t i = 0; i < size; ++i) decimals[i] = decimal::shortest(number(i));
      for (std::size_t i = 0; i < size; ++i) digits[i] = decimal::digits_of(decimals[i]);
      for (std::size_t i = 0; i < size; ++i) {
        out = print_json(out, number(i), digits[i]);
        *out++ = ',';
      }
    }
  }
  return out;
}

// The longest text of an element, with its comma.
template <typename T>
constexpr std::size_t max_element_text =
    std::is_integral_v<T> ? std::max(std::numeric_limits<T>::digits10 + 3, 6) : 26;

// Appends numbered pieces of text in order, whichever thread has them first. None waits its turn.
class OrderedText {
 public:
  explicit OrderedText(std::string& out) : out_(out) {}

  void add(std::size_t index, std::string_view text) {
    const std::lock_guard lock(mutex_);
    if (index != next_) {
      early_.emplace(index, text);
      return;
    }
    out_ += text;
    while (const auto following = early_.extract(++next_)) out_ += following.mapped();
  }

 private:
  std::mutex mutex_;
  std::string& out_;
  std::size_t next_ = 0;
  std::map<std::size_t, std::string> early_;
};

template <typename T>
void put_elements(std::string& out, std::string_view bytes) {
  constexpr std::size_t piece_bytes = printed_piece_count * sizeof(T);
  const std::size_t count = bytes.size() / sizeof(T);
  const std::size_t pieces = (count + printed_piece_count - 1) / printed_piece_count;
  const auto print_piece = [&](std::size_t index, auto take) {
    // NOLINTNEXTLINE(*-member-init): written before it is read
    std::array<char, printed_piece_count * max_element_text<T> + max_printed_size> text;
    take({text.data(),
          print_elements<T>(text.data(), bytes.substr(index * piece_bytes, piece_bytes))});
  };
  // Pages that stay untouched cost nothing, and growing would copy all that has been printed.
  if (pieces > 1) out.reserve(out.size() + count * max_element_text<T> + printed_piece_count);
  if (count < min_parallel_count) {
    for (std::size_t index = 0; index < pieces; ++index) {
      print_piece(index, [&](std::string_view text) { out += text; });
    }
  } else {
    OrderedText ordered(out);
    in_parallel(pieces, [&](std::size_t index) {
      print_piece(index, [&](std::string_view text) { ordered.add(index, text); });
    });
  }
  if (count != 0) out.pop_back();
}

}  // namespace

bool try_read_long_array(JsonReader& reader, DataType type, std::span<std::byte> out) {
  const std::size_t count = out.size() / element_size(type);
  if (count < min_parallel_count) return false;
  JsonReader ahead = reader;
  if (!ahead.try_symbol('[')) return false;
  const std::string_view text = ahead.unread();
  ArrayDivider divider(text, count);
  visit_element_type(type, [&]<typename T>(T) {
    in_parallel(std::min(text.size() / read_piece_bytes + 1, max_readers), [&](std::size_t) {
      while (TextPiece* piece = divider.next()) {
        *piece = read_piece(*piece, reinterpret_cast<T*>(out.data()));
      }
    });
  });
  const char* const end = divider.end();
  if (end == nullptr) return false;
  ahead.skip(static_cast<std::size_t>(end - text.data()));
  reader = ahead;
  return true;
}

void put_json_numbers(std::string& out, DataType type, std::string_view bytes) {
  visit_element_type(type, [&]<typename T>(T) { put_elements<T>(out, bytes); });
}

}  // namespace pyruntime
