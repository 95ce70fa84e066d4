#include "scheduler/sequence/sequence_scheduler.h"

#include "base/text.h"

namespace pyruntime {
namespace {

Signature with_added_inputs(Signature signature, const SequenceOptions& options) {
  for (const Control& control : options.controls) {
    signature.inputs.push_back({control.name, control.type, {1}});
  }
  for (const StateSpec& state : options.states) {
    signature.inputs.push_back({state.input, state.type, state.dims});
    signature.inputs.back().is_ragged = !options.joins_states;
  }
  return signature;
}

}  // namespace

SequenceScheduler::SequenceScheduler(Core& core, std::string name, std::int64_t version,
                                     Signature signature, SequenceOptions options)
    : Scheduler(core, std::move(name), version, std::move(signature), options.preserves_order),
      options_(std::move(options)),
      batching_{.has_dynamic_batching = true,
                .preferred_sizes = options_.preferred_sizes,
                .max_delay_us = options_.max_delay_us},
      full_signature_(with_added_inputs(Model::signature(), options_)) {
  sequences_.max_load_factor(0.5F);
  const auto current = core.registry().find(Model::name(), latest_version);
  const auto* earlier = dynamic_cast<const SequenceScheduler*>(current.get());
  termination_reasons_ =
      earlier != nullptr ? earlier->termination_reasons_ : std::make_shared<TerminationReasons>();
}

std::size_t SequenceScheduler::waiting() const {
  std::size_t calls = entries_.size();
  for (const Instance& instance : instances_) calls -= instance.open_calls;
  return calls;
}

bool SequenceScheduler::holds(const SequenceId& id) const {
  const auto found = sequences_.find(id);
  return found != sequences_.end() && found->second.is_open;
}

void SequenceScheduler::enqueue(QueueEntry& entry) {
  Call& call = *entry.call;
  Request& request = call.request;
  if (options_.is_iterative && !is_sequence(request.context->sequence_id)) generate_id(request);
  if (auto why = rejection_reason(call)) {
    if (request.context->sequence_start) abandon(request.context->sequence_id);
    return fail(entry, Code::invalid_argument, std::move(*why));
  }
  if (options_.is_iterative) {  // each iteration must see the inputs unchanged
    for (Tensor& input : request.inputs) input.data = protect(input.data);
  }

  const Context& context = *request.context;
  const SequenceId& own = context.sequence_id;
  Sequence& sequence = sequences_.try_emplace(own, own, long_lived_memory_).first->second;
  if (context.sequence_start) termination_reasons_->forget(sequence.id);
  sequence.is_open = !context.sequence_end && !options_.is_iterative;
  sequence.steps.push_back({.call = call.id,
                            .entry = &entry,
                            .inputs = request.inputs.size(),
                            .outputs = request.outputs.size(),
                            .is_start = context.sequence_start,
                            .is_last = !sequence.is_open});
  sequence_of_call_.emplace(call.id, &sequence);
  add_to_ordering(call);
  if (context.timeout_us != 0) {
    entry.timeout.set(core().timers(), after(call.arrived, microseconds(context.timeout_us)),
                      [this, id = call.id] { time_out(id); });
  }
  core().wake(*this);
  if (sequence.steps.size() != 1) return;
  clear_phase(sequence);
  advance(sequence);
}

void SequenceScheduler::generate_id(Request& request) {
  Context& context = edit(request.context);
  do {
    context.sequence_id = generated_id(options_.controls, generated_ids_++);
  } while (sequences_.contains(context.sequence_id));
  context.sequence_start = true;
  context.sequence_end = false;
}

// Clients match on the texts that Triton has too.
std::optional<std::string> SequenceScheduler::rejection_reason(const Call& call) const {
  const Context& context = *call.request.context;
  const SequenceId& id = context.sequence_id;
  if (signature().batches() && call.rows != 1 && !call.request.inputs.empty()) {
    return text("inference request to model '", name(),
                "' must specify batch-size 1 due to requirements of sequence batcher, got ",
                call.rows);
  }
  if (!is_sequence(id)) {
    return text("inference request to model '", name(),
                "' must specify a non-zero or non-empty correlation ID, as its sequence_id");
  }
  const auto about = [&](const auto&... problem) {
    return text("inference request for sequence ", sequence_text(id), " to model '", name(), "'",
                problem...);
  };
  if (const auto problem = id_problem(options_.controls, id)) return about(": ", *problem);
  if (context.sequence_start || holds(id)) return std::nullopt;
  const std::string* reason = termination_reasons_->find(id);
  return about(
      " must specify the START flag on the first request of the sequence",
      reason == nullptr ? "" : "; the sequence with this id has ended, because " + *reason);
}

// Moves a sequence that has no phase, and no running step, to its next phase. May destroy it.
void SequenceScheduler::advance(Sequence& sequence) {
  invariant(sequence.phase == Phase::none);
  if (sequence.steps.empty() && !sequence.is_open) {
    sequences_.erase(sequences_.find(sequence.id));
  } else if (sequence.batcher == nullptr) {
    sequence.phase = Phase::backlog;
    backlog_.emplace(sequence.steps.front().call, &sequence);
  } else if (!sequence.steps.empty()) {
    begin_step(sequence);
  } else if (sequence.streams.empty()) {
    sequence.phase = Phase::idle;
    sequence.idle_since = core().now();
    idle_.push_back(sequence);
    if (!idle_timer_.is_set()) set_idle_timer();
  }
  fill_slots();
  core().wake(*this);
}

void SequenceScheduler::fill_slots() {
  while (!backlog_.empty() && !batchers_.empty()) {
    InstanceBatcher& batcher = *std::ranges::min_element(
        batchers_, {}, [](InstanceBatcher& one) { return one.slots.taken(); });
    if (!batcher.slots.has_free()) return;
    Sequence& sequence = *backlog_.begin()->second;
    clear_phase(sequence);
    sequence.batcher = &batcher;
    sequence.slot = batcher.slots.take();
    begin_step(sequence);
  }
}

void SequenceScheduler::begin_step(Sequence& sequence) {
  const Step& step = sequence.steps.front();
  QueueEntry& entry = *step.entry;
  Request& request = entry.call->request;
  const bool starts = !entry.is_rescheduled && (step.is_start || sequence.must_start);
  if (starts) sequence.state.reset(options_.states);
  if (starts != request.context->sequence_start) {
    Context& context = edit(request.context);
    context.sequence_start = starts;
    if (entry.is_rescheduled) context.sequence_end = false;
  }
  sequence.must_start = false;

  // The step may have begun before: in an earlier iteration, or on an instance that was lost.
  request.inputs.resize(step.inputs);
  request.inputs.reserve(step.inputs + options_.controls.size() + options_.states.size());
  add_controls(options_.controls, signature().batches(), request);
  sequence.state.add_to(options_.states, signature().batches(), request);

  entry.position = {.order = ++last_order_};
  sequence.phase = Phase::ready;
  if (ThrottledCalls::must_wait(*entry.call)) return throttled_.add(*entry.call);
  sequence.batcher->ready.insert(entry.position, *entry.call);
}

void SequenceScheduler::answer(QueueEntry& entry, Response response) {
  const CallId call = entry.call->id;
  const bool is_final = response.is_final;
  const auto owner = sequence_of_call_.find(call);
  if (owner == sequence_of_call_.end()) return respond_in_order(entry, std::move(response));
  Sequence& sequence = *owner->second;
  if (sequence.steps.empty() || sequence.steps.front().call != call) {  // an earlier step's stream
    respond_in_order(entry, std::move(response));
    if (!is_final) return;
    sequence_of_call_.erase(call);
    std::erase(sequence.streams, call);
    if (sequence.steps.empty()) advance(sequence);
    return;
  }

  if (!options_.states.empty() && response.status.ok()) take_state(sequence, response);
  if (!response.is_empty || !response.status.ok()) {
    sequence.must_start = entry.call->request.context->sequence_start && !response.status.ok();
  }
  if (!is_final) return respond_in_order(entry, std::move(response));
  // Only a corrupt worker ends a rescheduled call that is `ready`.
  const bool is_in_batch = sequence.phase == Phase::offered;
  if (!is_in_batch) clear_phase(sequence);
  sequence.steps.front().entry = nullptr;
  respond_in_order(entry, std::move(response));
  if (!is_in_batch) end_step(sequence);
}

void SequenceScheduler::take_state(Sequence& sequence, Response& response) {
  const Step& step = sequence.steps.front();
  const auto asked = std::span(step.entry->call->request.outputs).first(step.outputs);
  const bool is_required = !step.is_last && !signature().is_decoupled;
  if (const auto problem = sequence.state.take(options_.states, signature().batches(), is_required,
                                               asked, response.outputs)) {
    response.status = {Code::internal, text("model '", name(), "' returned ", *problem)};
  }
}

void SequenceScheduler::on_batch_end(const Batch& batch, std::span<const CallId> rescheduled) {
  for (const CallId call : batch.calls) {
    if (is_filler(call)) continue;
    Sequence& sequence = *sequence_of_call_.at(call);
    QueueEntry* entry = sequence.steps.front().entry;
    clear_phase(sequence);
    if (!rescheduled.empty() && rescheduled.front() == call) {
      rescheduled = rescheduled.subspan(1);
      entry->is_rescheduled = true;
      begin_step(sequence);
    } else if (entry != nullptr && !options_.states.empty()) {
      sequence.phase = Phase::answering;
    } else {
      end_step(sequence);
    }
  }
}

void SequenceScheduler::end_step(Sequence& sequence) {
  const Step step = sequence.steps.front();
  sequence.steps.pop_front();
  if (step.entry == nullptr) {
    sequence_of_call_.erase(step.call);
  } else {
    sequence.streams.push_back(step.call);
  }
  if (step.is_last) release_slot(sequence);
  advance(sequence);
}

void SequenceScheduler::clear_phase(Sequence& sequence) {
  const Phase phase = std::exchange(sequence.phase, Phase::none);
  if (phase == Phase::backlog) backlog_.erase(sequence.steps.front().call);
  if (phase == Phase::idle) idle_.erase(sequence);
  if (phase == Phase::offered) --sequence.batcher->offered;
  if (phase == Phase::ready) {
    sequence.batcher->ready.erase(sequence.steps.front().entry->position);
    throttled_.erase(*sequence.steps.front().entry->call);
  }
}

void SequenceScheduler::release_slot(Sequence& sequence) {
  invariant(sequence.phase == Phase::none);
  if (InstanceBatcher* batcher = std::exchange(sequence.batcher, nullptr))
    batcher->slots.free(sequence.slot);
  sequence.state.clear();
  sequence.must_start = false;
  for (const CallId stream : std::exchange(sequence.streams, {})) sequence_of_call_.erase(stream);
}

}  // namespace pyruntime
