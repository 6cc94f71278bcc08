/* A stand-in for the driver's libnvidia-ml.so.1, so that the real pynvml binding
 * runs on machines without a GPU. It reports made-up devices and readings.
 *
 * Device count: $FAKE_NVML_COUNT, else what $FAKE_NVML_COUNT_FILE holds, else 0.
 * $FAKE_NVML_IDLE=1 makes device 1 sit idle.
 * $FAKE_NVML_UNSUPPORTED=1 makes utilisation, power, temperature and the later memory call answer
 * NOT_SUPPORTED, as MIG devices and some consumer cards do.
 * $FAKE_NVML_ONE_SOCKET=1 puts every device next to both CPUs.
 * While the file $FAKE_NVML_LOST exists, device 1 has fallen off the bus.
 * Beside $FAKE_NVML_COUNT_FILE, a file with one of these endings sets the state of device N:
 * .sick_N asks for a reset, .ecc_N has had ECC errors, .held_N has 4 GiB that no process
 * accounts for, .other_N has process 1 on it, .mig_N is cut into two MIG instances, and
 * .unified_N shares its memory with the CPU.
 * A call not defined here raises NVMLError_FunctionNotFound, as on an old driver. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
enum { RESERVED = 1 << 29 };
typedef void *Device;

static unsigned count(void) {
  const char *env = getenv("FAKE_NVML_COUNT");
  if (env) return atoi(env);
  unsigned n = 0;
  const char *path = getenv("FAKE_NVML_COUNT_FILE");
  FILE *f = path ? fopen(path, "r") : NULL;
  if (f) { if (fscanf(f, "%u", &n) != 1) n = 0; fclose(f); }
  return n;
}
/* A handle is the card's index plus 1. For a MIG instance, higher bits hold its place plus 1. */
static unsigned index_of(Device d) { return ((uintptr_t)d & 0xffff) - 1; }
static unsigned instance_of(Device d) { return (uintptr_t)d >> 16; }
static int is_lost(Device d) {
  const char *path = getenv("FAKE_NVML_LOST");
  return path && index_of(d) == 1 && access(path, F_OK) == 0;
}
static int has(Device d, const char *state) {
  char path[4096];
  const char *base = getenv("FAKE_NVML_COUNT_FILE");
  snprintf(path, sizeof path, "%s.%s_%u", base ? base : "/nonexistent", state, index_of(d));
  return access(path, F_OK) == 0;
}
static int reading(Device d, unsigned *out, unsigned value) {
  if (is_lost(d)) return GPU_IS_LOST;
  if (getenv("FAKE_NVML_UNSUPPORTED")) return NOT_SUPPORTED;
  *out = value;
  return OK;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "fake NVML error"; }
int nvmlSystemGetDriverVersion(char *s, unsigned n) { snprintf(s, n, "580.00"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = count(); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Device *d) {
  if (i >= count()) return INVALID_ARGUMENT;
  *d = (Device)(uintptr_t)(i + 1);
  return is_lost(*d) ? GPU_IS_LOST : OK;
}
/* GPU-<hash of host and index>-0000-4000-8000-<index> */
int nvmlDeviceGetUUID(Device d, char *s, unsigned n) {
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  uint32_t h = 2166136261u + index_of(d) * 2654435761u;
  for (char *c = host; *c; c++) h = (h ^ *c) * 16777619u;
  snprintf(s, n, "%s-%08x-%04x-4000-8000-%012x", instance_of(d) ? "MIG" : "GPU", h, instance_of(d), index_of(d));
  return OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Device *d) {
  char own[96];
  for (unsigned i = 0; i < count(); i++) {
    for (uintptr_t instance = 0; instance <= 2; instance++) {
      *d = (Device)(instance << 16 | (i + 1));
      nvmlDeviceGetUUID(*d, own, sizeof own);
      if (!strcmp(own, uuid)) return OK;
    }
  }
  return NOT_FOUND;
}
int nvmlDeviceGetIndex(Device d, unsigned *i) { *i = index_of(d); return OK; }
int nvmlDeviceGetMinorNumber(Device d, unsigned *i) { *i = index_of(d); return OK; }
int nvmlDeviceGetName(Device d, char *s, unsigned n) {
  snprintf(s, n, has(d, "unified") ? "Fake GH200 480GB" : "Fake V100-32GB");
  return OK;
}
int nvmlDeviceGetMigMode(Device d, unsigned *now, unsigned *pending) {
  *now = *pending = 1;
  return has(d, "mig") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(Device d, unsigned *n) { *n = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device d, unsigned i, Device *instance) {
  *instance = (Device)((i + 1ul) << 16 | (uintptr_t)d);
  return i < 2 ? OK : NOT_FOUND;
}
int nvmlDeviceGetMemoryInfo(Device d, unsigned long long *m) {
  if (is_lost(d)) return GPU_IS_LOST;
  m[0] = 32ull << 30; m[2] = (index_of(d) + 1ull + 4 * has(d, "held")) << 30;
  m[2] += RESERVED; m[1] = m[0] - m[2];
  return OK;
}
/* After its version, the later struct has total, reserved, free and used. */
int nvmlDeviceGetMemoryInfo_v2(Device d, unsigned long long *m) {
  if (getenv("FAKE_NVML_UNSUPPORTED")) return NOT_SUPPORTED;
  unsigned long long first[3];
  int error = nvmlDeviceGetMemoryInfo(d, first);
  m[1] = first[0]; m[2] = RESERVED; m[3] = first[1]; m[4] = first[2] - RESERVED;
  return error;
}
int nvmlDeviceGetUtilizationRates(Device d, unsigned *u) {
  u[1] = 10;
  return reading(d, u, getenv("FAKE_NVML_IDLE") && index_of(d) == 1 ? 0 : 70 + index_of(d));
}
int nvmlDeviceGetPowerUsage(Device d, unsigned *mw) { return reading(d, mw, 200000); }
int nvmlDeviceGetTemperature(Device d, int sensor, unsigned *c) { return reading(d, c, 60); }
typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *n, Process *found) {
  *n = has(d, "other");
  if (*n && !found) return INSUFFICIENT_SIZE;
  if (*n) *found = (Process){1, 1ull << 30};
  return OK;
}
int nvmlDeviceGetTotalEccErrors(Device d, int type, int counter, unsigned long long *n) {
  *n = 3 * has(d, "ecc");
  return OK;
}
enum { RECOVERY_ACTION = 230, UNSIGNED_INT = 1 };
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; unsigned long long value; } Field;
int nvmlDeviceGetFieldValues(Device d, int n, Field *f) {
  for (; n--; f++) {
    f->type = UNSIGNED_INT;
    f->status = f->id == RECOVERY_ACTION ? OK : NOT_SUPPORTED;
    f->value = has(d, "sick");
  }
  return OK;
}
/* Even devices sit next to CPU 0, odd ones next to CPU 1; all on memory node 0. */
int nvmlDeviceGetCpuAffinity(Device d, unsigned words, unsigned long *mask) {
  memset(mask, 0, words * sizeof *mask);
  mask[0] = getenv("FAKE_NVML_ONE_SOCKET") ? 3 : 1ul << (index_of(d) % 2);
  return OK;
}
int nvmlDeviceGetCpuAffinityWithinScope(Device d, unsigned words, unsigned long *mask, unsigned scope) {
  return nvmlDeviceGetCpuAffinity(d, words, mask);
}
int nvmlDeviceGetMemoryAffinity(Device d, unsigned words, unsigned long *mask, unsigned scope) {
  memset(mask, 0, words * sizeof *mask);
  mask[0] = 1;
  return OK;
}
int nvmlDeviceGetNumaNodeId(Device d, unsigned *node) { return NOT_SUPPORTED; }
