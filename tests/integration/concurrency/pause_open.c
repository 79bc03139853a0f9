// When preloaded, this pauses a process at its PAUSE_OPEN_NUMBER-th open of PAUSE_FILE for writing, which is where
// DuckDB takes its lock. It creates the file PAUSE_MARKER, and resumes once another process has deleted that.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define POLL_INTERVAL_MICROSECONDS 10000
#define MAX_POLL_COUNT 6000

static void wait_for_marker_removal(const char *marker) {
    close(creat(marker, 0600));
    for (int poll_count = 0; poll_count < MAX_POLL_COUNT && access(marker, F_OK) == 0; poll_count++) {
        usleep(POLL_INTERVAL_MICROSECONDS);
    }
}

int open(const char *path, int flags, ...) {
    static int open_count;
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, int);
    va_end(arguments);
    if ((flags & O_RDWR) && strcmp(path, getenv("PAUSE_FILE")) == 0) {
        open_count++;
        if (open_count == atoi(getenv("PAUSE_OPEN_NUMBER"))) {
            wait_for_marker_removal(getenv("PAUSE_MARKER"));
        }
    }
    return openat(AT_FDCWD, path, flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));
