/* What the parts of the stand-in share. One library plays the driver, the runtime, cuBLAS and NVML. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define MIB ((size_t)1 << 20)

/* The card. bin/nvidia-smi tells the same story. */
#define CARD_NAME "NVIDIA H100 80GB HBM3"
#define CARD_BYTES (81559 * MIB)
#define CARD_MAJOR 9
#define CARD_MINOR 0
#define CARD_ARCH (10 * CARD_MAJOR + CARD_MINOR)
#define MAX_THREADS_PER_BLOCK 1024

/* A value that is never null and never repeats, for an object that has no state here. */
INTERNAL void *new_handle(void);

/* What this process holds on the card, its context included. */
INTERNAL size_t bytes_in_use(void);

/* Work that is sent to such a stream is recorded into a graph, and does not happen. */
INTERNAL bool is_capturing(cudaStream_t stream);

/* Keeps an error for cudaGetLastError, and returns it. */
INTERNAL cudaError_t fail(cudaError_t error);
