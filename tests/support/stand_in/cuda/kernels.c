/* No kernel runs. A launch only checks that the kernel's library holds code which this card could run. */
#include "stand_in.h"

#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

/* The layout of what nvcc embeds in a library: a header, and then an image for each architecture. */
struct fat_binary {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
};

struct image {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t unused[3];
    uint32_t arch;
};

enum { IMAGE_OF_PTX = 1 };

struct wrapper {
    uint32_t magic, version;
    const struct fat_binary *binary;
};

struct kernel {
    const void *host_function;
    const char *name;
    const struct fat_binary *binary;
};

static void *kernels; /* A tree of them, ordered by host function. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int compare(const void *left, const void *right) {
    const struct kernel *a = left, *b = right;
    return (a->host_function > b->host_function) - (a->host_function < b->host_function);
}

/* The driver compiles PTX for any later card. Machine code runs only on its own generation. */
static bool runs_here(const struct image *image) {
    if (image->arch > CARD_ARCH) return false;
    return image->kind == IMAGE_OF_PTX || image->arch / 10 == CARD_MAJOR;
}

static bool has_code(const struct fat_binary *binary) {
    const char *next = (const char *)binary + binary->header_size;
    const char *end = next + binary->size;
    while (next < end) {
        const struct image *image = (const struct image *)next;
        if (runs_here(image)) return true;
        next += image->header_size + image->size;
    }
    return false;
}

static cudaError_t launch(const void *host_function) {
    struct kernel wanted = {host_function};
    pthread_mutex_lock(&lock);
    struct kernel **found = tfind(&wanted, &kernels, compare);
    struct kernel *kernel = found ? *found : NULL;
    pthread_mutex_unlock(&lock);
    if (!kernel || has_code(kernel->binary)) return cudaSuccess;
    fprintf(stderr, "The stand-in GPU has no code for %s\n", kernel->name);
    return fail(cudaErrorNoKernelImageForDevice);
}

/* Kernels that were compiled into a library. nvcc's glue calls these as the library loads. */

const struct wrapper *__cudaRegisterFatBinary(const struct wrapper *wrapper) { return wrapper; }

void __cudaRegisterFunction(const struct wrapper *wrapper, const void *host_function, char *device_function,
                            const char *name) {
    struct kernel *kernel = malloc(sizeof *kernel);
    *kernel = (struct kernel){host_function, name, wrapper->binary};
    pthread_mutex_lock(&lock);
    *(struct kernel **)tsearch(kernel, &kernels, compare) = kernel;
    pthread_mutex_unlock(&lock);
}

cudaError_t __cudaGetKernel(const void **kernel, const void *host_function) {
    *kernel = host_function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel) { return launch(kernel); }

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    return launch(function);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return launch(function);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = MAX_THREADS_PER_BLOCK,
        .numRegs = 32,
        .ptxVersion = CARD_ARCH,
        .binaryVersion = CARD_ARCH,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, 0);
}

/* Kernels that Triton and Inductor have just compiled for this card. */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = new_handle();
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = MAX_THREADS_PER_BLOCK; break;
        case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
        default: *value = 0;
    }
    return CUDA_SUCCESS;
}
