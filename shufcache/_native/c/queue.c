/* Many reads in one system call, where Linux offers that. It only gains for reads past the page cache. */
#include "kernel.h"

#if defined(__linux__) && defined(__has_include)
#if __has_include(<linux/aio_abi.h>)
#define HAS_QUEUES
#endif
#endif

#ifdef HAS_QUEUES
#include <errno.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Destroying a queue takes milliseconds, so idle ones are kept. The GIL guards them, and a fork does not copy them. */
#define MAX_IDLE 256
static aio_context_t idle[MAX_IDLE];
static int idle_count;
static pid_t owner;

Queue queue_take(void) {
    if (owner != getpid()) idle_count = 0;
    owner = getpid();
    aio_context_t queue = 0;
    return idle_count ? idle[--idle_count] : syscall(SYS_io_setup, QUEUE_DEPTH, &queue) ? 0 : queue;
}

void queue_return(Queue queue) {
    if (queue && idle_count < MAX_IDLE) idle[idle_count++] = queue;
    else if (queue) syscall(SYS_io_destroy, queue);
}

void queue_read(Queue *queue, int file, Range *ranges, int count) {
    struct iocb blocks[QUEUE_DEPTH], *pointers[QUEUE_DEPTH];
    struct io_event events[QUEUE_DEPTH];
    for (int i = 0; i < count; i++) {
        blocks[i] = (struct iocb){.aio_data = i, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = file,
                                  .aio_buf = (uintptr_t)ranges[i].into, .aio_nbytes = ranges[i].size,
                                  .aio_offset = ranges[i].offset};
        pointers[i] = &blocks[i];
    }
    for (long pending = *queue ? syscall(SYS_io_submit, *queue, count, pointers) : 0; pending > 0;) {
        long got = syscall(SYS_io_getevents, *queue, pending, pending, events, NULL);
        if (got < 0 && errno != EINTR) { /* destroying it waits for the reads, which would else write later */
            syscall(SYS_io_destroy, *queue);
            *queue = 0;
            return;
        }
        for (long i = 0; i < got; i++, pending--)
            if (events[i].res > 0) ranges[events[i].data].done = events[i].res;
    }
}
#else
Queue queue_take(void) { return 0; }
void queue_return(Queue queue) {}
void queue_read(Queue *queue, int file, Range *ranges, int count) {}
#endif
