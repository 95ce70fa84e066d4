// Encodes tensors as the nested arrays of KServe V1: see kserve_v1.h.
#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "base/utf8.h"
#include "codec/base64.h"
#include "codec/elements.h"
#include "codec/json_data.h"
#include "codec/json_writer.h"
#include "codec/kserve_v1.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// A tensor with no elements has no size to bound the brackets that its shape calls for.
constexpr std::size_t max_empty_arrays = 1U << 20U;

// Prints a tensor's elements in order, a sub-array at a time.
class Printer {
 public:
  explicit Printer(const Tensor& tensor)
      : tensor_(&tensor), rest_(tensor.data.view()), holds_json_(holds_json(tensor)) {
    if (auto problem = size_problem(tensor)) throw Error(Code::internal, std::move(*problem));
    const auto zero = std::ranges::find(tensor.shape, 0);
    const auto arrays = element_count({tensor.shape.begin(), zero});
    if (zero != tensor.shape.end() && (!arrays || *arrays > max_empty_arrays)) {
      refuse("output '", tensor.name, "' has the shape ", shape_text(tensor.shape),
             ", which is more than ", max_empty_arrays, " empty arrays");
    }
  }

  const std::string& name() const { return tensor_->name; }

  void put(std::string& out, std::size_t depth) {
    if (depth == tensor_->shape.size()) return put_element(out);
    out += '[';
    for (std::int64_t index = 0; index < tensor_->shape[depth]; ++index) {
      if (index != 0) out += ',';
      put(out, depth + 1);
    }
    out += ']';
  }

 private:
  void put_element(std::string& out) {
    if (tensor_->type == DataType::bytes) return put_bytes(out, take_bytes_element(rest_));
    visit_element_type(tensor_->type, [&]<typename T>(T) {
      const auto element = widened(element_at<T>(rest_, 0));
      rest_.remove_prefix(sizeof(T));
      if (std::isfinite(element)) {
        put_json(out, element);
      } else {
        out += "null";  // as KServe's own servers write it
      }
    });
  }

  void put_bytes(std::string& out, std::string_view element) const {
    if (holds_json_) {
      out += element;
      return;
    }
    if (is_utf8(element)) return put_json(out, element);
    out += R"({"b64":")";
    append_base64(out, element);
    out += R"("})";
  }

  const Tensor* tensor_;
  std::string_view rest_;
  bool holds_json_;
};

void put_named(std::string& out, std::vector<Printer>& printers, std::size_t depth) {
  out += '{';
  for (Printer& printer : printers) {
    if (&printer != &printers.front()) out += ',';
    put_json(out, printer.name());
    out += ':';
    printer.put(out, depth);
  }
  out += '}';
}

}  // namespace

void encode_v1(const Tensors& tensors, std::string& out) {
  std::set<std::string_view> names;
  for (const Tensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      refuse("two outputs are named ", quoted_text(tensor.name), "; use the V2 protocol");
    }
  }
  std::vector<Printer> printers(tensors.begin(), tensors.end());
  if (tensors.empty()) {
    out += "[]";
  } else if (tensors.size() == 1) {
    const bool is_scalar = tensors.front().shape.empty();
    if (is_scalar) out += '[';
    printers.front().put(out, 0);
    if (is_scalar) out += ']';
  } else if (std::ranges::all_of(tensors, [&](const Tensor& tensor) {
               return !tensor.shape.empty() && tensor.shape[0] == tensors.front().shape[0];
             })) {
    out += '[';
    for (std::int64_t row = 0; row < tensors.front().shape[0]; ++row) {
      if (row != 0) out += ',';
      put_named(out, printers, 1);
    }
    out += ']';
  } else {
    put_named(out, printers, 0);
  }
}

}  // namespace pyruntime
