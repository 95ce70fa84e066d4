// The parts of the extension module `pyruntime._core`.
#pragma once

#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>  // here, because every file must convert a type in the same way

#include <string_view>

namespace pyruntime {

namespace py = pybind11;
using py::literals::operator""_a;

void bind_telemetry(py::module_& module);
void bind_frontend(py::module_& module);
void bind_models(py::module_& module);
void bind_packets(py::module_& module);
void bind_packet_calls(py::module_& module);
void bind_graphs(py::module_& module);
void bind_engine(py::module_& module);
void bind_http(py::module_& module);
void bind_inference(py::module_& module);
void bind_packet_codecs(py::module_& module);
void bind_grpc(py::module_& module);
void bind_bulk(py::module_& module);

// Lets other threads run, on a thread that is not the loop's.
template <typename Work>
auto without_gil_if(bool is_off_loop, Work work) {
  if (!is_off_loop) return work();
  const py::gil_scoped_release unlocked;
  return work();
}

// For calling Python from the core, which is in the middle of a change and cannot be unwound. An
// exception is logged as `source`'s and goes no further. Says whether there was none.
template <typename Work>
bool guarded(const py::object& source, Work work) {
  try {
    work();
    return true;
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable(source);
    return false;
  }
}

// Copies an attribute of a Python object.
template <typename Field>
void read(py::handle from, const char* name, Field& field) {
  field = from.attr(name).cast<Field>();
}

// For messages, which may quote bytes that are not UTF-8.
inline py::str lossy_str(std::string_view bytes) {
  return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(
      bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace"));
}

inline py::list byte_pairs(const auto& headers) {
  py::list pairs;
  for (const auto& [name, value] : headers) {
    pairs.append(py::make_tuple(py::bytes(name), py::bytes(value)));
  }
  return pairs;
}

}  // namespace pyruntime
