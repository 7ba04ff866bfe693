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
#include <sys/uio.h>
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
    struct iovec pieces[QUEUE_DEPTH];
    long reads = 0;
    for (int i = 0; i < count; i++) {
        Range range = ranges[i], before = ranges[i ? i - 1 : 0];
        pieces[i] = (struct iovec){range.into, range.size};
        /* Ranges that touch in the file but not in memory are pieces of one read. */
        if (i && before.offset + before.size == range.offset && before.into + before.size != range.into) {
            blocks[reads - 1].aio_nbytes++;
            continue;
        }
        blocks[reads] = (struct iocb){.aio_data = i, .aio_lio_opcode = IOCB_CMD_PREADV, .aio_fildes = file,
                                      .aio_buf = (uintptr_t)&pieces[i], .aio_nbytes = 1, .aio_offset = range.offset};
        pointers[reads] = &blocks[reads];
        reads++;
    }
    for (long pending = *queue ? syscall(SYS_io_submit, *queue, reads, pointers) : 0; pending > 0;) {
        long got = syscall(SYS_io_getevents, *queue, pending, pending, events, NULL);
        if (got < 0 && errno != EINTR) { /* destroying it waits for the reads, which would else write later */
            syscall(SYS_io_destroy, *queue);
            *queue = 0;
            return;
        }
        for (long i = 0; i < got; i++, pending--) {
            Range *range = &ranges[events[i].data];
            for (int64_t rest = events[i].res; rest > 0; rest -= range++->done)
                range->done = rest < range->size ? rest : range->size;
        }
    }
}
#else
Queue queue_take(void) { return 0; }
void queue_return(Queue queue) {}
void queue_read(Queue *queue, int file, Range *ranges, int count) {}
#endif
