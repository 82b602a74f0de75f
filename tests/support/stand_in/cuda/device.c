/* The card's description, its one context, and errors. */
#include "stand_in.h"

#include <dlfcn.h>
#include <stdio.h>

#define VERSION 13000
#define CONTEXT ((CUcontext)0x10)

static const int ATTRIBUTES[CU_DEVICE_ATTRIBUTE_MAX] = {
    [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = CARD_MAJOR,
    [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = CARD_MINOR,
    [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MAX_THREADS_PER_BLOCK,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z] = 64,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT32_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 * 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 227 * 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 * 1024,
    [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 * MIB,
    [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1980000,
    [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 2619000,
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120,
    [CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY] = true,
    [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = true,
    [CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH] = true,
    [CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH] = true,
    [CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED] = true,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = true,
    [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = true,
};
#define ATTRIBUTE(name) ATTRIBUTES[CU_DEVICE_ATTRIBUTE_##name]

static __thread cudaError_t last_error;

void *new_handle(void) {
    static uintptr_t last = 0x1000;
    return (void *)__atomic_add_fetch(&last, 0x10, __ATOMIC_RELAXED);
}

/* The card */

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? ATTRIBUTES[attribute] : 0;
    return CUDA_SUCCESS;
}

/* The runtime numbers the attributes as the driver does. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = CARD_NAME,
        .major = CARD_MAJOR,
        .minor = CARD_MINOR,
        .totalGlobalMem = CARD_BYTES,
        .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
        .warpSize = ATTRIBUTE(WARP_SIZE),
        .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
        .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y), ATTRIBUTE(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
        .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
        .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
        .canMapHostMemory = ATTRIBUTE(CAN_MAP_HOST_MEMORY),
        .unifiedAddressing = ATTRIBUTE(UNIFIED_ADDRESSING),
    };
    return cudaSuccess;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, CARD_NAME);
    return CUDA_SUCCESS;
}

/* Questions that always have the same answer. Both kinds of status spell success as 0. */

#define ANSWER(result, value) { *(result) = (value); return 0; }

cudaError_t cudaGetDeviceCount(int *count) ANSWER(count, 1)
cudaError_t cudaGetDevice(int *device) ANSWER(device, 0)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, VERSION)
CUresult cuDriverGetVersion(int *version) ANSWER(version, VERSION)
CUresult cuDeviceGetCount(int *count) ANSWER(count, 1)
CUresult cuDeviceGet(CUdevice *device, int ordinal) ANSWER(device, 0)
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) ANSWER(bytes, CARD_BYTES)
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(device, 0)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, CONTEXT)
CUresult cuCtxGetFlags(unsigned *flags) ANSWER(flags, CU_CTX_SYNC_MEMOPS)
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) ANSWER(id, 1)
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) ANSWER(uuid, (CUuuid){0})
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) ANSWER(context, CONTEXT)

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = true;
    return CUDA_SUCCESS;
}

/* Functions by name. The header renames some, as cuMemGetInfo to cuMemGetInfo_v2. */

static void *function_named(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    char revised[128];
    snprintf(revised, sizeof revised, "%s_v2", name);
    return dlsym(library, name) ?: dlsym(library, revised);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *function = function_named(name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    return (cudaError_t)cuGetProcAddress(name, function, version, flags, (void *)status);
}

/* Errors */

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaSuccess: return "no error";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorNoKernelImageForDevice: return "no kernel image is available for the device";
        case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
        case cudaErrorCapturedEvent: return "operation not permitted on an event of a capturing stream";
        default: return "refused by the stand-in GPU";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **text) { return cuGetErrorString(error, text); }
