#include "frontend/infer_context.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "codec/infer.h"
#include "codec/request_rules.h"
#include "engine/engine.h"
#include "frontend/admission.h"
#include "frontend/bulk_copies.h"
#include "frontend/seldon_headers.h"
#include "frontend/shared_regions.h"

namespace pyruntime {

InferContext::InferContext(Engine& engine, DecodedRequest decoded, const SharedRegions* regions)
    : engine_(&engine),
      model_(engine.find(decoded.model, decoded.version, *decoded.request.context)),
      request_(std::move(decoded.request)),
      format_(std::move(decoded.format)) {
  if (decoded.is_raw) describe_raw_input(request_.inputs.front(), *model_, engine.pool());
  if (!decoded.shared_inputs.empty() || !format_.shared_outputs.empty()) {
    if (regions == nullptr) refuse(shared_memory_is_off);
    open_regions(*regions, decoded);
  }
  fill_inputs(decoded.fills);
  for (const ClassifiedOutput& output : format_.classified_outputs) {
    labels_.push_back(model_->labels(output.name));
  }
}

BulkCopies& InferContext::copies() {
  auto& copies = request_.host_copies;
  if (copies == nullptr) copies = std::make_shared<BulkCopies>(engine_->bulk_jobs());
  return static_cast<BulkCopies&>(*copies);
}

// Does so now if that is quick. If not, a bulk thread does once the request has been submitted. It
// then also moves the inputs that are on the heap into the pool, or the loop would have to.
void InferContext::fill_inputs(std::vector<InputFill>& fills) {
  const auto is_misplaced = [](const BufferRef& data) {
    return data.size() >= smallest_pooled_tensor && data.arena() == nullptr;
  };
  std::size_t cost = 0;
  for (const InputFill& fill : fills) cost += fill.cost;
  for (const Tensor& input : request_.inputs)
    cost += is_misplaced(input.data) ? input.data.size() : 0;
  if (cost <= max_copied_on_loop) {
    for (const InputFill& fill : fills) fill.run();
    fills.clear();
    return;
  }
  for (Tensor& input : request_.inputs) {
    if (!is_misplaced(input.data)) continue;
    BufferRef pooled = engine_->pool().allocate(input.data.size());
    if (pooled.arena() == nullptr) break;  // the pool is full
    const auto copy = [from = input.data.view(), to = pooled.data()] {
      std::memcpy(to, from.data(), from.size());
    };
    fills.push_back({pooled.size(), std::exchange(input.data, pooled.share()), copy});
  }
  if (!fills.empty()) copies().defer(std::move(fills));
}

// Makes room for the inputs, and holds the outputs' regions. What is on a GPU is left to the core.
void InferContext::open_regions(const SharedRegions& regions, DecodedRequest& decoded) {
  Pool& pool = engine_->pool();
  // A sparse object costs the client nothing, however large it is.
  std::uint64_t bytes_left = pool.usage_table().limit();
  CudaRanges cuda;
  for (const SharedInput& shared : decoded.shared_inputs) {
    const std::size_t index = shared.index;
    const SharedRange& range = shared.range;
    Tensor& input = request_.inputs[index];
    for_tensor("input", index, input.name, [&] {
      const auto region = regions.find(range.region);
      region->check_range(range.offset, range.size);
      if (range.size > bytes_left) {
        refuse("a request may have ", pool.usage_table().limit(),
               " bytes of inputs in shared memory; raise --pool-byte-size");
      }
      bytes_left -= range.size;
      if (region->cuda()) {
        cuda.inputs.emplace_back(index, CudaRange{region->cuda(), range.offset, range.size});
      } else {
        admit(range.size);
        input.data = pool.allocate(range.size);
        const auto read = [region, index, name = input.name, offset = range.offset,
                           bytes = std::span(input.data.data(), range.size)] {
          for_tensor("input", index, name, [&] { region->read(offset, bytes); });
        };
        decoded.fills.push_back({range.size, {}, read});
      }
    });
  }
  std::size_t position = 0;
  for (const auto& [name, range] : format_.shared_outputs) {
    for_tensor("output", position++, name, [&] {
      const auto is_twin = [&](const auto& other) { return other.name == name; };
      if (std::ranges::count_if(format_.shared_outputs, is_twin) > 1) {
        refuse("it is asked for in several ranges of shared memory; name one");
      }
      auto region = regions.find(range.region);
      region->check_range(range.offset, range.size);
      if (region->cuda()) {
        cuda.outputs.emplace_back(name, CudaRange{region->cuda(), range.offset, range.size});
      } else {
        copies().add_output({name, range}, std::move(region));
      }
    });
  }
  if (!cuda.inputs.empty() || !cuda.outputs.empty()) {
    request_.cuda_ranges = std::make_shared<CudaRanges>(std::move(cuda));
  }
}

void InferContext::require_one_response(std::string_view endpoint) const {
  if (!model_->signature().is_decoupled) return;
  throw Error(
      Code::unsupported,
      text(endpoint, " doesn't support models with decoupled transaction policy; call model '",
           model_->name(), "' through generate_stream or ModelStreamInfer"));
}

void InferContext::give_headers(Headers headers, bool is_on_stream) {
  auto context = std::make_shared<Context>(*request_.context);
  if (is_pipeline()) context->server_id = prepare_pipeline_headers(headers);
  if (is_on_stream) context->server_id.clear();
  model_->filter_headers(headers);
  context->headers = std::move(headers);
  request_.context = std::move(context);
}

Headers InferContext::reply_headers() const {
  if (context_ == nullptr || context_->headers.empty() || !is_pipeline()) return {};
  Headers headers;
  headers.reserve(context_->headers.size() + 1);
  headers.assign(context_->headers.begin(), context_->headers.end());
  headers.emplace_back(server_id_header, context_->server_id);
  return headers;
}

void InferContext::admit(std::size_t more) {
  try {
    admit_decoded(*model_, request_, more);
  } catch (const Error&) {
    // What follows this START must not go on with an earlier sequence of the same id.
    const Context& context = *request_.context;
    if (context.sequence_start) engine_->core().abandon(*model_, context.sequence_id);
    throw;
  }
}

CallId InferContext::submit(Caller& caller, std::uint64_t tag, Instant deadline) {
  invariant(context_ == nullptr);
  if (is_refusable_) {
    admit(0);
  } else {
    request_.reservation = {model_->model_quota(), Reservation::Kind::work, weight(request_)};
  }
  context_ = request_.context;
  if (engine_->tracer().is_on() && request_.trace == nullptr) {
    trace_ = engine_->tracer().sample(model_->name(), arrival_);
    if (trace_) request_.trace = trace_->trace();
  }
  return engine_->submit(model_, std::move(request_), caller, tag, deadline);
}

void InferContext::prepare(Response& response) {
  if (trace_) trace_->on_send();
  if (format_.shared_outputs.empty() && labels_.empty()) return;
  for (std::size_t index = 0; index < response.outputs.size() && response.status.ok(); ++index) {
    Tensor& output = response.outputs[index];
    try {
      prepare_output(output, response.outputs);
    } catch (const Error& error) {
      response.status = about_tensor(error, "output", index, output.name).status();
    } catch (const std::bad_alloc&) {
      response.status = {Code::unavailable, "the server has no memory for this response"};
    }
  }
  if (!response.status.ok()) response.outputs.clear();
}

void InferContext::prepare_output(Tensor& output, const Tensors& all) {
  for (const auto& [name, range] : format_.shared_outputs) {
    if (name != output.name) continue;
    if (std::ranges::count(all, name, &Tensor::name) > 1) {
      refuse("several outputs have this name, and a range of shared memory holds one");
    }
    if (output.data.size() > range.size) {
      refuse("shared memory size specified with the request (", range.size,
             " bytes) should be at least ", output.data.size(), " bytes to hold the results");
    }
    output.data = {};  // it was written before the response came here
    return;
  }
  for (std::size_t index = 0; index < labels_.size(); ++index) {
    const auto& [name, classes] = format_.classified_outputs[index];
    if (name != output.name) continue;
    classify(output, model_->signature().batches(), classes, labels_[index].get());
    return;
  }
}

}  // namespace pyruntime
