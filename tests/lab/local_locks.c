/* Makes locks behave as on NFS with `nolock`, for LD_PRELOAD: no process sees another's. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int unlocked(int descriptor, int command, void *argument) {
    if (command == F_OFD_GETLK)
        ((struct flock *)argument)->l_type = F_UNLCK;
    if (command == F_OFD_GETLK || command == F_OFD_SETLK)
        return 0;
    return syscall(SYS_fcntl, descriptor, command, argument);
}

int fcntl(int, int, ...) __attribute__((alias("unlocked")));
int fcntl64(int, int, ...) __attribute__((alias("unlocked")));
