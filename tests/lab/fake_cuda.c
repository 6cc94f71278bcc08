/* A stand-in for the driver's libcuda.so.1, with the state that psboot asks a process about. */
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_INITIALIZED = 3 };
static int state = NOT_INITIALIZED;

static int cards;

/* Like the real one, it reads the variable once. With FAKE_CUDA_READS_AT_LOAD, that is too early. */
static void count_cards(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  for (cards = visible && *visible; visible && (visible = strchr(visible, ',')); visible++) cards++;
}
__attribute__((constructor)) static void load(void) { if (getenv("FAKE_CUDA_READS_AT_LOAD")) count_cards(); }

int cuInit(unsigned flags) {
  if (!cards) count_cards();
  return state = OK;
}
int cuDeviceGetCount(int *count) { *count = cards; return state; }
int cuStreamQuery(void *stream) { return state; }
/* This is no part of CUDA. It makes all later calls return an error, as a failed kernel does. */
void fail_kernel(int error) { state = error; }
