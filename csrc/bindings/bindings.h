// The parts of the extension module `pyruntime._core`.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

namespace pyruntime {

void bind_telemetry(pybind11::module_& module);
void bind_frontend(pybind11::module_& module);
void bind_models(pybind11::module_& module);
void bind_packets(pybind11::module_& module);
void bind_packet_calls(pybind11::module_& module);
void bind_graphs(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_devices(pybind11::module_& module);
void bind_inference(pybind11::module_& module);
void bind_packet_codecs(pybind11::module_& module);
void bind_grpc(pybind11::module_& module);

// Lets other threads run, on a thread that is not the loop's.
template <typename Work>
auto without_gil_if(bool is_off_loop, Work work) {
  if (!is_off_loop) return work();
  const pybind11::gil_scoped_release unlocked;
  return work();
}

// For calling Python from the core, which is in the middle of a change and cannot be unwound. An
// exception is logged as `source`'s and goes no further. Says whether there was none.
template <typename Work>
bool guarded(const pybind11::object& source, Work work) {
  try {
    work();
    return true;
  } catch (pybind11::error_already_set& error) {
    error.discard_as_unraisable(source);
    return false;
  }
}

// For messages, which may quote bytes that are not UTF-8.
inline pybind11::str lossy_str(std::string_view bytes) {
  return pybind11::reinterpret_steal<pybind11::str>(PyUnicode_DecodeUTF8(
      bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace"));
}

inline pybind11::list byte_pairs(const auto& headers) {
  pybind11::list pairs;
  for (const auto& [name, value] : headers) {
    pairs.append(pybind11::make_tuple(pybind11::bytes(name), pybind11::bytes(value)));
  }
  return pairs;
}

}  // namespace pyruntime
