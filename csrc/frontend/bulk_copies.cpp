#include "frontend/bulk_copies.h"

#include <algorithm>
#include <new>
#include <utility>

#include "codec/request_rules.h"
#include "engine/bulk_jobs.h"
#include "frontend/shared_regions.h"

namespace pyruntime {
namespace {

constexpr std::size_t written_piece_bytes = 256 << 10;  // `stop_writing` waits for one at most

Status outcome_of(const auto& work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    return error.status();
  } catch (const std::bad_alloc&) {
    return {Code::unavailable, "the server has no memory for this request"};
  }
}

}  // namespace

void BulkCopies::start(std::function<void()> work, Done done) {
  const auto outcome = std::make_shared<Status>();
  jobs_.start([outcome, work = std::move(work)] { *outcome = outcome_of(work); },
              [outcome, self = shared_from_this(), done = std::move(done)] {
                self->fills_.clear();  // so that the model has the only reference to its inputs
                done(*outcome);
              },
              BulkJobs::Kind::copy);
}

std::optional<Status> BulkCopies::fill_inputs(Done done) {
  if (fills_.empty()) return Status{};
  start(
      [this] {
        for (const InputFill& fill : fills_) fill.run();
      },
      std::move(done));
  return std::nullopt;
}

std::optional<Status> BulkCopies::write_outputs(const Tensors& outputs, Done done) {
  std::vector<Write> writes;
  std::size_t bytes = 0;
  for (Target& target : targets_) {
    const auto& [name, range] = target.output;
    if (std::ranges::count(outputs, name, &Tensor::name) != 1) continue;
    const BufferRef& data = find_named(outputs, name)->data;
    if (data.size() > range.size) continue;
    if (std::exchange(target.is_filled, true)) {
      return about_tensor({Code::invalid_argument, std::string(range_is_filled)}, "output", 0, name)
          .status();
    }
    writes.push_back({&target, data.view()});
    bytes += data.size();
  }
  auto work = [this, writes = std::move(writes)] {
    for (const Write& one : writes) write(one);
  };
  if (bytes <= max_copied_on_loop) return outcome_of(work);
  start(std::move(work), std::move(done));
  return std::nullopt;
}

void BulkCopies::write(const Write& one) {
  const SharedOutput& output = one.target->output;
  for_tensor("output", 0, output.name, [&] {
    for (std::size_t done = 0; done < one.bytes.size(); done += written_piece_bytes) {
      const std::lock_guard lock(writing_);
      if (is_stopped_) throw Error(Code::cancelled, "the request was cancelled");
      one.target->region->write(output.range.offset + done,
                                one.bytes.substr(done, written_piece_bytes));
    }
  });
}

void BulkCopies::stop_writing() {
  is_stopped_ = true;
  const std::lock_guard lock(writing_);
}

}  // namespace pyruntime
