/* Stands in for libnvidia-ml.so.1, so that the real pynvml runs on a machine with no GPU.
 *
 * Each answer is a file in the folder $FAKE_NVML, read anew on every call: `count`, and `DEVICE.FIELD`. A GPU's DEVICE
 * is its index, and that of its slice N is 100 * (index + 1) + N. A file that holds `!15` makes the call return 15,
 * and one that holds `...` makes it block until the file changes. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, VERSION_MISMATCH = 25, MOST_SLICES = 7 };
typedef unsigned long long bytes;
typedef intptr_t handle; /* DEVICE + 1, since a handle is never null */
struct memory { bytes total, free, used; };
struct memory_v2 { unsigned version; bytes total, reserved, free, used; };

static int answer(handle device, const char *field, char *text, unsigned size, int if_missing) {
    char path[4096];
    if (device) snprintf(path, sizeof path, "%s/%d.%s", getenv("FAKE_NVML"), (int)device - 1, field);
    else snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), field);
    do {
        FILE *file = fopen(path, "r");
        if (!file) return if_missing;
        text[fread(text, 1, size - 1, file)] = 0;
        fclose(file);
    } while (!strcmp(text, "...") && !usleep(10000));
    return text[0] == '!' ? atoi(text + 1) : SUCCESS;
}

static int number(handle device, const char *field, unsigned *value, int if_missing) {
    char text[32] = "";
    int status = answer(device, field, text, sizeof text, if_missing);
    *value = atoi(text);
    return status;
}

int nvmlInitWithFlags(unsigned flags) { return number(0, "count", &flags, NOT_FOUND); }
const char *nvmlErrorString(int status) { return "An error that only the driver can name"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return number(0, "count", count, NOT_FOUND); }
int nvmlDeviceGetUUID(handle device, char *text, unsigned size) { return answer(device, "uuid", text, size, NOT_FOUND); }
int nvmlDeviceGetName(handle device, char *text, unsigned size) { return answer(device, "name", text, size, NOT_FOUND); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *device) {
    *device = index + 1;
    return number(*device, "uuid", &index, NOT_FOUND);
}

int nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending) {
    *pending = 0;
    return number(device, "mig", current, NOT_SUPPORTED);
}

int nvmlDeviceGetMaxMigDeviceCount(handle device, unsigned *count) {
    *count = MOST_SLICES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle device, unsigned index, handle *slice) {
    return nvmlDeviceGetHandleByIndex_v2(100 * device + index, slice);
}

/* The file holds their number. The caller's entries are zeroed already, which is all that is needed of them. */
int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, void *processes) {
    int status = number(device, "processes", count, NOT_SUPPORTED);
    return status ? status : *count && !processes ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(handle device, unsigned *rates) { return number(device, "percent", rates, NOT_SUPPORTED); }

/* `DEVICE.switch` and `DEVICE.nvlink` each name a group of GPUs that are connected in that way. */
static int in_one_group(handle one, handle other, const char *field) {
    unsigned first, second;
    return !number(one, field, &first, NOT_FOUND) && !number(other, field, &second, NOT_FOUND) && first == second;
}

int nvmlDeviceGetTopologyCommonAncestor(handle one, handle other, unsigned *level) {
    *level = in_one_group(one, other, "switch") ? 10 : 50;
    return number(0, "topology", &(unsigned){0}, NOT_SUPPORTED);
}

int nvmlDeviceGetP2PStatus(handle one, handle other, unsigned capability, unsigned *status) {
    *status = capability == 2 && in_one_group(one, other, "nvlink") ? 0 : 5;
    return SUCCESS;
}

/* The file holds the total, what the driver reserves, and what programs use. */
int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory_v2 *memory) {
    char text[96] = "";
    if (memory->version != (2 << 24 | sizeof *memory)) return VERSION_MISMATCH;
    int status = answer(device, "memory", text, sizeof text, NOT_SUPPORTED);
    sscanf(text, "%llu %llu %llu", &memory->total, &memory->reserved, &memory->used);
    memory->free = memory->total - memory->reserved - memory->used;
    return status ? status : answer(0, "v2", text, sizeof text, SUCCESS);
}

int nvmlDeviceGetMemoryInfo(handle device, struct memory *memory) {
    char text[96] = "";
    bytes reserved = 0;
    int status = answer(device, "memory", text, sizeof text, NOT_SUPPORTED);
    sscanf(text, "%llu %llu %llu", &memory->total, &reserved, &memory->used);
    memory->used += reserved;
    memory->free = memory->total - memory->used;
    return status;
}
