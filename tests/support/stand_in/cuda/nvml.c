/* NVML, through which vLLM finds the card without starting CUDA. No wheel has its header. */
#include "stand_in.h"

#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

struct memory {
    unsigned long long total, free, used;
};

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "refused by the stand-in GPU"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = new_handle();
    return index == 0 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) {
    return nvmlDeviceGetHandleByIndex_v2(0, device);
}

int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
    *major = CARD_MAJOR;
    *minor = CARD_MINOR;
    return SUCCESS;
}

int nvmlDeviceGetName(void *device, char *name, unsigned size) {
    snprintf(name, size, CARD_NAME);
    return SUCCESS;
}

int nvmlDeviceGetUUID(void *device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-00000000-0000-0000-0000-000000000000");
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *device, struct memory *memory) {
    *memory = (struct memory){CARD_BYTES, CARD_BYTES - bytes_in_use(), bytes_in_use()};
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }

/* torch asserts that these exist. */
int nvmlDeviceGetComputeRunningProcesses(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
