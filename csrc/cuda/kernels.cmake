# Compiles the copy kernel, for kernels.cpp to embed. Nothing links to CUDA, and a build without
# the kernel still serves on a GPU, with one copy for each request of a batch. So this is done
# while configuring, where an nvcc that does not work can be a warning.
if(PYRUNTIME_KERNELS)
  find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT PYRUNTIME_KERNELS OR NOT NVCC)
  message(STATUS "Building without nvcc: batches on a GPU will be gathered by plain copies")
  return()
endif()

set(kernel ${CMAKE_CURRENT_LIST_DIR}/copy_tiles)
set(image ${PROJECT_BINARY_DIR}/copy_tiles.fatbin)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel}.cu ${kernel}.h)
if(${kernel}.cu IS_NEWER_THAN ${image} OR ${kernel}.h IS_NEWER_THAN ${image})
  set(targets -gencode=arch=compute_90,code=compute_90)  # PTX, for later GPUs
  foreach(sm 75 80 86 89 90)
    list(APPEND targets -gencode=arch=compute_${sm},code=sm_${sm})
  endforeach()
  file(REMOVE ${image})
  execute_process(
    COMMAND ${NVCC} -fatbin -lineinfo ${targets} -I${PROJECT_SOURCE_DIR}/csrc -o ${image} ${kernel}.cu
    RESULT_VARIABLE failure
    ERROR_VARIABLE complaints)
  if(failure)
    message(WARNING "Building without the CUDA kernel, because ${NVCC} failed:\n${complaints}")
    return()
  endif()
endif()
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/kernels.cpp PROPERTIES
  COMPILE_DEFINITIONS PYRUNTIME_KERNEL_IMAGE="${image}"
  COMPILE_OPTIONS -fno-lto  # which would part the assembly's local symbol from its user
  OBJECT_DEPENDS ${image})
