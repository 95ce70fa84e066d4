
#include <system_error>

#include "base/status.h"
#include "bindings/bindings.h"

using namespace pyruntime;

namespace {

void bind_errors(py::module_& module) {
  py::native_enum<Code>(module, "Code", "enum.Enum")
      .value("OK", Code::ok)
      .value("UNKNOWN", Code::unknown)
      .value("INTERNAL", Code::internal)
      .value("NOT_FOUND", Code::not_found)
      .value("INVALID_ARGUMENT", Code::invalid_argument)
      .value("UNAVAILABLE", Code::unavailable)
      .value("UNSUPPORTED", Code::unsupported)
      .value("ALREADY_EXISTS", Code::already_exists)
      .value("CANCELLED", Code::cancelled)
      .value("DEADLINE_EXCEEDED", Code::deadline_exceeded)
      .value("STEP_FAILED", Code::step_failed)
      .finalize();

  static const py::handle error_type = py::exception<Error>(module, "Error").release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      py::set_error(error_type,
                    py::make_tuple(error.status().code, lossy_str(error.status().message)));
    } catch (const std::system_error& error) {
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.what()));
    }
  });
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  bind_errors(module);
  bind_telemetry(module);
  bind_frontend(module);
  bind_models(module);
  bind_engine(module);
  bind_bulk(module);
  bind_packets(module);
  bind_packet_calls(module);
  bind_graphs(module);
  bind_inference(module);
  bind_http(module);
  bind_packet_codecs(module);
  bind_grpc(module);
}
