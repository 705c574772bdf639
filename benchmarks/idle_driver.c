/* A stand-in for libcuda.so.1 that does nothing, so that only the caller's own time is left. */
#include <stdint.h>
#include <string.h>

long launches;

static int succeed(void) { return 0; }
static int launch(void) { return launches++, 0; }
static int give_device(int *device) { return *device = 0; }
static int give_handle(void **handle) { return *handle = &launches, 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    const char *handles[] = {"cuDevicePrimaryCtxRetain", "cuCtxGetCurrent", "cuModuleLoadData",
                             "cuModuleGetFunction"};
    *function = succeed;
    for (int n = 0; n < 4; n++)
        if (!strcmp(name, handles[n])) *function = give_handle;
    if (!strcmp(name, "cuLaunchKernel")) *function = launch;
    if (!strcmp(name, "cuDeviceGet")) *function = give_device;
    if (!strcmp(name, "cuGetProcAddress")) *function = cuGetProcAddress_v2;
    if (found) *found = 0;
    return 0;
}
