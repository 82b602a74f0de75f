/* cuBLAS multiplies nothing. Its callers only insist on a handle, and on being offered an algorithm. */
#include "stand_in.h"

int cublasCreate_v2(void **handle) {
    *handle = new_handle();
    return 0;
}

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
    *found = 1;
    return 0;
}
