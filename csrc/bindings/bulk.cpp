// Lets pyruntime/common/bulk.py call Python functions on the bulk threads.
#include <pthread.h>

#include <atomic>

#include "base/bulk_threads.h"
#include "base/status.h"
#include "bindings/bindings.h"

namespace pyruntime {
namespace {

std::atomic<int> open_bulk_calls = 0;

// Returns false if there is no thread to be had.
bool start_bulk_call(py::object function) {
  ++open_bulk_calls;
  try {
    run_on_bulk_thread([owned = function.ptr()] {
      {
        const py::gil_scoped_acquire locked;
        const auto call = py::reinterpret_steal<py::object>(owned);
        guarded(call, [&] { call(); });
      }
      if (--open_bulk_calls == 0) open_bulk_calls.notify_all();
    });
  } catch (const std::exception&) {
    --open_bulk_calls;
    return false;
  }
  function.release();  // the thread owns it now, and cannot have begun while we hold the GIL
  return true;
}

void wait_for_bulk_calls() {
  const py::gil_scoped_release unlocked;
  for (int open = open_bulk_calls; open != 0; open = open_bulk_calls) open_bulk_calls.wait(open);
}

}  // namespace

void bind_bulk(py::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { open_bulk_calls = 0; });
  module.def("start_bulk_call", &start_bulk_call);
  module.def("wait_for_bulk_calls", &wait_for_bulk_calls);
}

}  // namespace pyruntime
