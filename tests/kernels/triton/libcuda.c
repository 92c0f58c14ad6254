/* A CUDA driver with no GPU, for Triton's own launcher to link against. It hands each launch to `on_launch`. */

#include <stdint.h>
#include <string.h>

#include "cuda.h"

void (*on_launch)(CUfunction function, const unsigned *grid_block_shared, CUstream stream, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  on_launch(function, &config->gridDimX, config->hStream, parameters);
  return CUDA_SUCCESS;
}

/* A function that gives one result. */
#define GIVES(name, value, type, ...) \
  CUresult name(type *result, ##__VA_ARGS__) { return *result = (type)(value), CUDA_SUCCESS; }

GIVES(cuCtxGetCurrent, 1, CUcontext)
GIVES(cuCtxGetDevice, 0, CUdevice)
GIVES(cuDeviceGet, 0, CUdevice, int ordinal)
GIVES(cuDriverGetVersion, CUDA_VERSION, int)
GIVES(cuModuleLoadData, 1, CUmodule, const void *image)
GIVES(cuModuleGetFunction, strdup(name), CUfunction, CUmodule module, const char *name)
GIVES(cuDeviceGetAttribute, 227 * 1024, int, CUdevice_attribute shared_memory_or_any, CUdevice device)
GIVES(cuFuncGetAttribute, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, int, CUfunction_attribute which,
      CUfunction function)

CUresult cuPointerGetAttribute(void *result, CUpointer_attribute which, CUdeviceptr address) {
  return *(CUdeviceptr *)result = address, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

/* Triton links against these, and no launch should call them. */
#define FAILS(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_ERROR_NOT_SUPPORTED; }

FAILS(cuCtxGetLimit, size_t *value, CUlimit limit)
FAILS(cuCtxSetLimit, CUlimit limit, size_t value)
FAILS(cuCtxSetCurrent, CUcontext context)
FAILS(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device)
FAILS(cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *status)

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "not in the mock", CUDA_SUCCESS; }
