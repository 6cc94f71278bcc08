/* A stand-in for the driver's libcuda.so.1, with the state that psboot asks a process about. */
enum { OK = 0, NOT_INITIALIZED = 3 };
static int state = NOT_INITIALIZED;

int cuInit(unsigned flags) { return state = OK; }
int cuDeviceGetCount(int *count) { return state; }
int cuStreamQuery(void *stream) { return state; }
/* This is no part of CUDA. It makes all later calls return an error, as a failed kernel does. */
void fail_kernel(int error) { state = error; }
