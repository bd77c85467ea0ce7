/* A libcuda.so.1 that sees one GPU and can do nothing with it. $RUMOR_FAKE_DRIVER_ERROR is the
 * number of an error with which it refuses to start. */
#include <rumor/status.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_DEVICE = 100, UUID_BYTES = 16 };

RUMOR_API int cuInit(unsigned flags);
RUMOR_API int cuDriverGetVersion(int *version);
RUMOR_API int cuGetErrorString(int result, const char **text);
RUMOR_API int cuDeviceGetCount(int *count);
RUMOR_API int cuDeviceGet(int *device, int ordinal);
RUMOR_API int cuDeviceGetName(char *name, int bytes, int device);
RUMOR_API int cuDeviceGetUuid(uint8_t *uuid, int device);

int cuInit(unsigned flags)
{
    (void)flags;
    const char *error = getenv("RUMOR_FAKE_DRIVER_ERROR");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (error) {
        return (int)strtol(error, NULL, 10);
    }
    return visible && strcmp(visible, "0") != 0 ? NO_DEVICE : 0;
}

int cuDriverGetVersion(int *version)
{
    *version = 12080;
    return 0;
}

int cuGetErrorString(int result, const char **text)
{
    (void)result;
    *text = "a fake error";
    return 0;
}

int cuDeviceGetCount(int *count)
{
    *count = 1;
    return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return 0;
}

int cuDeviceGetName(char *name, int bytes, int device)
{
    snprintf(name, (size_t)bytes, "Fake GPU %d", device);
    return 0;
}

int cuDeviceGetUuid(uint8_t *uuid, int device)
{
    memset(uuid, 0xAB + device, UUID_BYTES);
    return 0;
}
