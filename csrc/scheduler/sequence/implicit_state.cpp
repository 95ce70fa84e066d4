#include "scheduler/sequence/implicit_state.h"

#include "base/text.h"
#include "core/signature.h"

namespace pyruntime {
namespace {

// Pooled bytes with a separate reference count, so that the scheduler's own reference does not
// decide whether a worker may overwrite them.
class View final : public Block {
 public:
  View(const BufferRef& bytes, bool is_protected)
      : Block(bytes.data(), bytes.size(), bytes.arena()),
        bytes_(bytes.share()),
        is_protected_(is_protected) {}

  // A model that works in place returns part of its view, and views must not pile up.
  static BufferRef unwrap(const BufferRef& part) {
    const auto* view = dynamic_cast<const View*>(part.block());
    if (view == nullptr) return part.share();
    return view->bytes_.slice(static_cast<std::size_t>(part.data() - view->bytes_.data()),
                              part.size());
  }

 private:
  bool is_borrowed() const override { return is_protected_; }
  void destroy() noexcept override { delete this; }

  BufferRef bytes_;
  bool is_protected_;
};

// A worker is sent a copy of bytes that are not in the pool.
BufferRef view(const BufferRef& bytes, bool is_protected) {
  return bytes.arena() == nullptr ? bytes.share() : BufferRef(*new View(bytes, is_protected));
}

// Such a state is cheaper to copy in and out than to keep a block of the heap for.
bool fits_inline(const BufferRef& bytes) {
  return bytes.size() <= 1024 && bytes.arena() == nullptr;
}

Shape with_batch(Shape dims, bool batches) {
  if (batches) dims.insert(dims.begin(), 1);
  return dims;
}

bool fits_spec(const Tensor& next, const StateSpec& spec, bool batches) {
  return next.type == spec.type && fits_batched(next.shape, spec.dims, batches) &&
         (!batches || next.shape[0] == 1);
}

}  // namespace

BufferRef protect(const BufferRef& bytes) { return view(bytes, true); }

void ImplicitState::reset(std::span<const StateSpec> specs) {
  values_.clear();
  for (const StateSpec& spec : specs) {
    values_.push_back({spec.initial.share(), std::pmr::string(values_.get_allocator())});
  }
}

void ImplicitState::add_to(std::span<const StateSpec> specs, bool batches, Request& request) const {
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const auto& [data, inline_bytes, shape] = values_[i];
    const StateSpec& spec = specs[i];
    const bool may_overwrite = spec.is_in_place && data.is_exclusive();
    BufferRef bytes =
        inline_bytes.empty() ? view(data, !may_overwrite) : Storage().copy(inline_bytes);
    Shape dims = shape.empty() ? with_batch(spec.initial_dims, batches) : shape;
    request.inputs.push_back({spec.input, spec.type, std::move(dims), std::move(bytes)});
    if (std::ranges::count(request.outputs, spec.output) == 0)
      request.outputs.push_back(spec.output);
  }
}

std::optional<std::string> ImplicitState::take(std::span<const StateSpec> specs, bool batches,
                                               bool is_required, std::span<const std::string> asked,
                                               Tensors& outputs) {
  for (const StateSpec& spec : specs) {
    const auto next = std::ranges::find(outputs, spec.output, &Tensor::name);
    if (next == outputs.end()) {
      if (is_required) return text("no output '", spec.output, "', the sequence's next state");
    } else if (!fits_spec(*next, spec, batches)) {
      return text("state '", spec.output, "' as ", name_of(next->type), " ",
                  shape_text(next->shape), ", but its configuration says ", name_of(spec.type), " ",
                  shape_text(with_batch(spec.dims, batches)));
    }
  }
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const auto next = std::ranges::find(outputs, specs[i].output, &Tensor::name);
    if (next == outputs.end()) continue;
    auto& [data, inline_bytes, shape] = values_[i];
    const bool is_as_initial =
        std::ranges::equal(std::span(next->shape).subspan(batches ? 1 : 0), specs[i].initial_dims);
    shape = is_as_initial ? Shape{} : next->shape;
    inline_bytes = fits_inline(next->data) ? next->data.view() : std::string_view();
    data = inline_bytes.empty() ? View::unwrap(next->data) : BufferRef();
    if (std::ranges::count(asked, next->name) == 0) outputs.erase(next);
  }
  return std::nullopt;
}

}  // namespace pyruntime
