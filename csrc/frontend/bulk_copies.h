// Fills a request's inputs, and writes its outputs to the client's shared memory: on the loop if
// they are small, and else on a bulk thread. InferContext makes one for a request that needs it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "codec/infer.h"
#include "core/host_copies.h"

namespace pyruntime {

class BulkJobs;
class SharedRegion;

class BulkCopies final : public HostCopies, public std::enable_shared_from_this<BulkCopies> {
 public:
  explicit BulkCopies(BulkJobs& jobs) : jobs_(jobs) {}

  void defer(std::vector<InputFill> fills) { fills_ = std::move(fills); }
  // An output that does not fit its range, or whose name is repeated, is not written.
  void add_output(SharedOutput output, std::shared_ptr<const SharedRegion> region) {
    targets_.push_back({std::move(output), std::move(region)});
  }

  std::optional<Status> fill_inputs(Done done) override;
  std::optional<Status> write_outputs(const Tensors& outputs, Done done) override;
  void stop_writing() override;

 private:
  struct Target {
    SharedOutput output;
    std::shared_ptr<const SharedRegion> region;
    bool is_filled = false;
  };
  struct Write {
    const Target* target;
    std::string_view bytes;
  };

  // `work` may throw Error.
  void start(std::function<void()> work, Done done);
  void write(const Write& one);

  BulkJobs& jobs_;
  std::vector<InputFill> fills_;
  std::vector<Target> targets_;
  std::mutex writing_;  // held for each piece of a write
  std::atomic<bool> is_stopped_ = false;
};

}  // namespace pyruntime
