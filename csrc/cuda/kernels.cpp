// Embeds the compiled copy kernel, which kernels.cmake builds if it finds nvcc.
#include "cuda/gpu.h"

#ifdef PYRUNTIME_KERNEL_IMAGE

asm(".pushsection .rodata\n"
    ".balign 64\n"
    "pyruntime_kernel_image:\n"
    ".incbin \"" PYRUNTIME_KERNEL_IMAGE
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char pyruntime_kernel_image[];

const void* pyruntime::cuda::kernel_image() { return pyruntime_kernel_image; }

#else

const void* pyruntime::cuda::kernel_image() { return nullptr; }

#endif
