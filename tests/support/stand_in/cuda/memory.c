/* Device memory is host memory that takes RAM only where it is written. Short copies really happen. */
#include "stand_in.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CONTEXT_BYTES (600 * MIB)
#define GRANULARITY (2 * MIB)
/* Anything longer is weights or KV, which no kernel will read and which would fill the RAM. */
#define LONGEST_WRITE (1 * MIB)

struct region {
    char *start;
    size_t size;
    enum cudaMemoryType type;
};

static void *regions; /* A tree of them, ordered by address. */
static size_t allocated;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Regions that overlap compare equal, so a region of one byte finds the one that holds it. */
static int compare(const void *left, const void *right) {
    const struct region *a = left, *b = right;
    if (a->start + a->size <= b->start) return -1;
    if (b->start + b->size <= a->start) return 1;
    return 0;
}

/* Its size is 0 if the address is ordinary memory. */
static struct region region_at(const void *address) {
    struct region byte = {(char *)address, 1}, result = {0};
    pthread_mutex_lock(&lock);
    struct region **found = tfind(&byte, &regions, compare);
    if (found) result = **found;
    pthread_mutex_unlock(&lock);
    return result;
}

static void *map_region(size_t size, enum cudaMemoryType type) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return NULL;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){start, size, type};
    pthread_mutex_lock(&lock);
    tsearch(region, &regions, compare);
    pthread_mutex_unlock(&lock);
    return start;
}

/* Returns the size that it had. */
static size_t unmap_region(void *start) {
    struct region byte = {start, 1};
    pthread_mutex_lock(&lock);
    struct region **found = tfind(&byte, &regions, compare);
    struct region *region = found ? *found : NULL;
    tdelete(&byte, &regions, compare);
    pthread_mutex_unlock(&lock);
    if (!region) return 0;
    size_t size = region->size;
    munmap(region->start, size);
    free(region);
    return size;
}

size_t bytes_in_use(void) { return CONTEXT_BYTES + allocated; }

static bool take(size_t size) {
    if (bytes_in_use() + size > CARD_BYTES) return false;
    __atomic_add_fetch(&allocated, size, __ATOMIC_RELAXED);
    return true;
}

static void give_back(size_t size) { __atomic_sub_fetch(&allocated, size, __ATOMIC_RELAXED); }

/* Allocation */

cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (!take(size)) return fail(cudaErrorMemoryAllocation);
    *pointer = map_region(size, cudaMemoryTypeDevice);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    give_back(unmap_region(pointer));
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    *pointer = map_region(size, cudaMemoryTypeHost);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
    unmap_region(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = CARD_BYTES - bytes_in_use();
    *total = CARD_BYTES;
    return cudaSuccess;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) { return (CUresult)cudaMemGetInfo(available, total); }

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    return (CUresult)cudaMalloc((void **)pointer, size);
}

CUresult cuMemFree(CUdeviceptr pointer) { return (CUresult)cudaFree((void *)pointer); }

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Virtual memory. A reserved range is usable at once, so physical memory is only counted. */

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    uintptr_t start = (uintptr_t)map_region(size + GRANULARITY, cudaMemoryTypeDevice);
    if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
    *pointer = (start + GRANULARITY - 1) / GRANULARITY * GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
    unmap_region((void *)pointer);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    if (!take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t *kept_size = malloc(sizeof size);
    *kept_size = size;
    *handle = (uintptr_t)kept_size;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    size_t *kept_size = (size_t *)handle;
    give_back(*kept_size);
    free(kept_size);
    return CUDA_SUCCESS;
}

/* UCX then takes the memory to have come from cuMemAlloc. */
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    return CUDA_ERROR_INVALID_VALUE;
}

/* Questions about a pointer */

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr pointer) {
    struct region region = region_at((void *)pointer);
    if (start) *start = (CUdeviceptr)region.start;
    if (size) *size = region.size;
    return region.size ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
    *on_device = on_host;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){
        .type = region_at(pointer).type,
        .devicePointer = (void *)pointer,
        .hostPointer = (void *)pointer,
    };
    return cudaSuccess;
}

/* The driver numbers the types of memory as the runtime does. */
static void describe(CUdeviceptr pointer, CUpointer_attribute attribute, void *value) {
    struct region region = region_at((void *)pointer);
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = pointer; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = region.type; break;
        case CU_POINTER_ATTRIBUTE_CONTEXT: cuCtxGetCurrent(value); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = 0; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)value = false; break;
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(CUmemoryPool *)value = NULL; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(char **)value = region.start; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = region.size; break;
        default: break;
    }
}

/* Triton asks this of each argument, and so refuses a CPU tensor as it would on a real card. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    if (!region_at((void *)pointer).size) return CUDA_ERROR_INVALID_VALUE;
    describe(pointer, attribute, value);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr pointer) {
    for (unsigned i = 0; i < count; i++) describe(pointer, attributes[i], values[i]);
    return CUDA_SUCCESS;
}

/* Copies and fills */

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (size <= LONGEST_WRITE && !is_capturing(stream)) memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, size, kind, NULL);
    return cudaDeviceSynchronize();
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return (CUresult)cudaMemcpyAsync((void *)to, (void *)from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
    if (size <= LONGEST_WRITE && !is_capturing(stream)) memset(to, byte, size);
    return cudaSuccess;
}
