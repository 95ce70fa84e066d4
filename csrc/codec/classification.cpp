// The classification extension: see infer.h.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <vector>

#include "base/half.h"
#include "codec/elements.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// The text is made on the loop's thread, and takes many times the memory of the numbers.
constexpr std::size_t max_results = 1 << 20;

// Integers are compared and printed as they are: a double would round the large ones.
template <typename T>
struct Score {
  T value;
  std::size_t index;

  // Whether this one ranks higher.
  bool operator<(const Score& other) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(value) != std::isnan(other.value)) return std::isnan(other.value);
    }
    return value > other.value || (!(value < other.value) && index < other.index);
  }
};

void put_value(std::string& out, std::integral auto value) { append_text(out, value); }

void put_value(std::string& out, double value) {
  std::array<char, 320> digits;  // NOLINT(*-member-init): holds "%f" of the largest double
  out.append(digits.data(),
             std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed, 6).ptr);
}

struct Ranking {
  std::size_t rows;
  std::size_t width;
  std::size_t classes;
  const Labels* labels;
  std::string results{};

  // `read` takes an index into the whole tensor.
  template <typename Read>
  void rank(Read read) {
    if (classes == 0) return;
    std::vector<Score<decltype(read(0))>> best;  // a heap, with the worst of them in front
    for (std::size_t row = 0; row < rows; ++row) {
      best.clear();
      for (std::size_t index = 0; index < width; ++index) {
        const typename decltype(best)::value_type score{read((row * width) + index), index};
        if (best.size() == classes) {
          if (!(score < best.front())) continue;
          std::pop_heap(best.begin(), best.end());
          best.pop_back();
        }
        best.push_back(score);
        std::push_heap(best.begin(), best.end());
      }
      std::sort_heap(best.begin(), best.end());
      for (const auto& [value, index] : best) {
        std::string result;
        put_value(result, value);
        add(result, index);
      }
    }
  }

  void add(std::string& result, std::size_t index) {
    result += text(":", index);
    if (labels != nullptr && index < labels->size() && !(*labels)[index].empty()) {
      result.append(":").append((*labels)[index]);
    }
    append_bytes_element(results, result);
  }
};

}  // namespace

void classify(Tensor& scores, bool has_rows, std::uint64_t classes, const Labels* labels) {
  if (scores.type == DataType::bytes || scores.type == DataType::boolean) {
    refuse("class result not available for output due to unsupported type '", name_of(scores.type),
           "'; classification needs numbers");
  }
  has_rows = has_rows && !scores.shape.empty();
  const std::size_t rows = has_rows ? static_cast<std::size_t>(scores.shape[0]) : 1;
  const std::size_t width =
      checked_count({scores.shape.begin() + (has_rows ? 1 : 0), scores.shape.end()});
  Ranking ranking{rows, width, std::min<std::size_t>(classes, width), labels};
  if (rows * ranking.classes > max_results) {
    refuse("classification would give ", rows * ranking.classes, " results, and the most is ",
           max_results, "; ask for fewer classes");
  }

  visit_element_type(scores.type, [&]<typename T>(T) {
    if constexpr (!std::is_same_v<T, bool>) {
      ranking.rank([&](std::size_t at) { return widened(element_at<T>(scores.data.view(), at)); });
    }
  });
  scores.type = DataType::bytes;
  scores.shape.resize(has_rows ? 1 : 0);
  scores.shape.push_back(static_cast<std::int64_t>(ranking.classes));
  scores.data = Storage().copy(ranking.results);
}

}  // namespace pyruntime
