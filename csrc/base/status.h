// Errors: `Status` is the outcome of a request, `Error` carries one as an exception, and
// `invariant` checks the server's own assumptions.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <source_location>
#include <stdexcept>
#include <string>

namespace pyruntime {

// `unknown` to `cancelled` are, in order, the codes of a Python model's `TritonError`.
enum class Code : std::uint8_t {
  ok,
  unknown,
  internal,
  not_found,
  invalid_argument,
  unavailable,
  unsupported,
  already_exists,
  cancelled,
  deadline_exceeded,
  step_failed,  // a graph's step failed, and the message begins with that step's name
};

struct Status {
  Code code = Code::ok;
  std::string message;          // may quote a client's bytes, so it need not be UTF-8
  bool is_bad_output = false;   // a model gave an output of the wrong name, type or shape
  bool is_worker_lost = false;  // the worker died while it had the request
  // The model that produced a bad output, if a later model refused it. It is a pointer to keep
  // Status small, because every step of a request moves several.
  std::shared_ptr<const std::string> producer{};

  bool blames(const std::string& model) const { return producer && *producer == model; }

  bool ok() const { return code == Code::ok; }
};

// Bad input, from a client or a worker. Whoever catches it answers with its status.
class Error : public std::exception {
 public:
  Error(Code code, std::string message) : status_{code, std::move(message)} {}
  explicit Error(Status status) : status_(std::move(status)) {}

  const Status& status() const { return status_; }
  const char* what() const noexcept override { return status_.message.c_str(); }

 private:
  Status status_;
};

// Checked in every build: serving on after a broken invariant could give a wrong answer.
inline void invariant(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) [[likely]] {
    return;
  }
  (void)std::fprintf(stderr, "pyruntime: broken invariant at %s:%u\n", where.file_name(),
                     where.line());
  std::abort();
}

}  // namespace pyruntime
