cmake_minimum_required(VERSION 3.22)
project(pyruntime LANGUAGES CXX)

option(PYRUNTIME_TESTS "Build the native tests if doctest is found" OFF)
option(PYRUNTIME_BENCHMARKS "Build the programs in benchmarks/native" OFF)
option(PYRUNTIME_FUZZER "Build the fuzzer, for ci/fuzz" OFF)
option(PYRUNTIME_PYTHON "Build the Python extensions" ON)
option(PYRUNTIME_NGHTTP2 "Build the native gRPC transport if libnghttp2 is found" ON)
option(PYRUNTIME_KERNELS "Compile the CUDA kernel if nvcc is found" ON)
set(PYRUNTIME_PROFILE "" CACHE STRING "The stage of a profile-guided build: generate or use")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-fno-plt)  # a jump and a cache line fewer for each library call
set(warnings -Wall -Wextra -Wshadow)

# ci/build-dist goes through both stages in one build folder, where the profile is written.
if(PYRUNTIME_PROFILE AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  message(FATAL_ERROR "A profile-guided build needs GCC. Set CXX=g++, or give ci/build-dist --quick")
elseif(PYRUNTIME_PROFILE STREQUAL "generate")
  add_compile_options(-fprofile-generate)
  add_link_options(-fprofile-generate)
elseif(PYRUNTIME_PROFILE STREQUAL "use")
  # Code that the training did not run is still compiled for speed, and threads may lose counts.
  add_compile_options(-fprofile-use -fprofile-partial-training -fprofile-correction
                      -Wno-missing-profile)
  add_link_options(-fprofile-use -fprofile-partial-training -fprofile-correction)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
elseif(PYRUNTIME_PROFILE)
  message(FATAL_ERROR "PYRUNTIME_PROFILE is '${PYRUNTIME_PROFILE}'; it may be generate or use")
endif()

# Each folder's files are compiled as one, which takes a fraction of the time and inlines more.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE ${warnings} $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

# Everything that knows nothing of Python.
file(GLOB_RECURSE native_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER native_sources EXCLUDE REGEX "/csrc/bindings/")
add_library(native STATIC ${native_sources})
target_include_directories(native PUBLIC csrc)
target_link_libraries(native PUBLIC rt ${CMAKE_DL_LIBS})  # shm_open and dlopen, before glibc 2.34
compile_by_folder(native)
include(csrc/cuda/kernels.cmake)
if(PYRUNTIME_PROFILE STREQUAL "use")  # with the profile, long JSON arrays take half as long again
  set_source_files_properties(${PROJECT_BINARY_DIR}/CMakeFiles/native.dir/Unity/unity_codec_cxx.cxx
                              PROPERTIES COMPILE_OPTIONS "-fno-profile-use;-fno-lto")
endif()

# The native gRPC transport. Without it, grpcio serves gRPC.
if(PYRUNTIME_NGHTTP2)
  find_path(NGHTTP2_INCLUDE_DIR nghttp2/nghttp2.h)
  find_library(NGHTTP2_LIBRARY nghttp2)
endif()
if(PYRUNTIME_NGHTTP2 AND NGHTTP2_INCLUDE_DIR AND NGHTTP2_LIBRARY)
  target_compile_definitions(native INTERFACE PYRUNTIME_HAS_NGHTTP2)
  target_include_directories(native SYSTEM PRIVATE ${NGHTTP2_INCLUDE_DIR})
  target_link_libraries(native PUBLIC ${NGHTTP2_LIBRARY})
else()
  message(STATUS "Building without libnghttp2: gRPC will use the slower grpcio transport")
  set_source_files_properties(csrc/frontend/grpc/session.cpp tests/fuzz/grpc_target.cpp
                              PROPERTIES HEADER_FILE_ONLY ON)
endif()

file(GLOB fuzz_targets CONFIGURE_DEPENDS tests/fuzz/*_target.cpp)
if(PYRUNTIME_TESTS)
  find_package(doctest)
endif()
if(doctest_FOUND)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(native_tests ${test_sources} ${fuzz_targets})
  target_link_libraries(native_tests PRIVATE native doctest::doctest)
  target_compile_definitions(native_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
  target_include_directories(native_tests PRIVATE tests/native)
  compile_by_folder(native_tests)
  set_source_files_properties(tests/native/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_options(native_tests PRIVATE $<$<CONFIG:Release>:-O1>)
endif()
if(PYRUNTIME_BENCHMARKS OR (PYRUNTIME_TESTS AND PYRUNTIME_PYTHON))  # a Python test runs them
  add_executable(bench_micro benchmarks/native/micro.cpp)
  target_link_libraries(bench_micro PRIVATE native)
  target_compile_options(bench_micro PRIVATE ${warnings} -O2)
endif()
if(PYRUNTIME_FUZZER)
  find_package(doctest REQUIRED)
  add_executable(fuzzer tests/fuzz/libfuzzer.cpp ${fuzz_targets})
  target_link_libraries(fuzzer PRIVATE native doctest::doctest -fsanitize=fuzzer)
endif()
if(NOT PYRUNTIME_PYTHON)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
target_link_libraries(_core PRIVATE native)
compile_by_folder(_core)
target_compile_options(_core PRIVATE -O2)
install(TARGETS _core DESTINATION pyruntime)

# The protocol's schema, which pyruntime.config.schema loads.
file(GLOB protos CONFIGURE_DEPENDS protos/*.proto)
add_custom_command(
  OUTPUT protocol.desc
  COMMAND Python::Interpreter -m grpc_tools.protoc --proto_path=${PROJECT_SOURCE_DIR}/protos
          --include_imports --descriptor_set_out=protocol.desc ${protos}
  DEPENDS ${protos}
  VERBATIM)
add_custom_target(protocol ALL DEPENDS protocol.desc)
install(FILES ${PROJECT_BINARY_DIR}/protocol.desc DESTINATION pyruntime)

# The objects that a model handles for each request, and the worker's loop.
file(GLOB worker_sources CONFIGURE_DEPENDS pyruntime/worker/native/*)
add_custom_command(
  OUTPUT _worker.cpp
  COMMAND Python::Interpreter -m cython --cplus --module-name pyruntime._worker
          -I ${PROJECT_SOURCE_DIR}/pyruntime/worker/native -o _worker.cpp
          ${PROJECT_SOURCE_DIR}/pyruntime/worker/native/_worker.pyx
  DEPENDS ${worker_sources}
  VERBATIM)
python_add_library(_worker MODULE WITH_SOABI ${PROJECT_BINARY_DIR}/_worker.cpp)
target_link_libraries(_worker PRIVATE native Python::NumPy)
target_compile_definitions(_worker PRIVATE NPY_NO_DEPRECATED_API=NPY_1_22_API_VERSION
                                           NPY_TARGET_VERSION=NPY_1_22_API_VERSION)
target_compile_options(_worker PRIVATE -O2)
install(TARGETS _worker DESTINATION pyruntime)
