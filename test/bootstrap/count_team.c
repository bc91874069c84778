/* count_team RANKS RANKS_A_MACHINE makes a team from a ring, with the library's own code for every
 * rank and tl/count between them. It prints what that costs a rank, and checks the team. */
#include "core/objects/team.h"
#include "network.h"

#include <ucc/api/tutti_ext.h>

#include <dirent.h>
#include <err.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    ucc_context_h  context;
    ucc_team_h     team;
    ucc_coll_req_h request;
    uint64_t       number;
} rank_t;

static rank_t  *ranks;
static uint32_t size;

/* One thread plays all ranks, so each would find the others late. The clock thus stands still. */
TUTTI_EXPORT int clock_gettime(clockid_t clock, struct timespec *time)
{
    *time = (struct timespec){.tv_sec = 1};
    return clock == CLOCK_PROCESS_CPUTIME_ID ? (int)syscall(SYS_clock_gettime, clock, time) : 0;
}

static void must(ucc_status_t status)
{
    if (status < 0)
        errx(1, "%s", tutti_last_error());
}

static ucc_status_t exchange(void *next_rank, const void *ours, size_t bytes, const void **next,
                             size_t *next_bytes)
{
    const tutti_address_t *address = ((const rank_t *)next_rank)->context->address;
    (void)ours, (void)bytes;
    *next       = address;
    *next_bytes = address->bytes;
    return UCC_OK;
}

static double heap(void)
{
    const struct mallinfo2 info = mallinfo2();
    return (double)(info.uordblks + info.hblkhd) / size;
}

static double descriptors(void)
{
    DIR     *directory = opendir("/proc/self/fd");
    unsigned count     = 0;
    if (!directory)
        err(1, "/proc/self/fd");
    while (readdir(directory))
        count++;
    closedir(directory);
    return (double)count / size;
}

static void open_contexts(uint32_t ranks_a_machine)
{
    const ucc_lib_params_t lib_params = {UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCC_THREAD_SINGLE};
    ucc_lib_config_h       lib_config;
    ucc_context_config_h   config;
    ucc_lib_h              lib;

    must(ucc_lib_config_read(NULL, NULL, &lib_config));
    must(ucc_init(&lib_params, lib_config, &lib));
    must(ucc_context_config_read(lib, NULL, &config));
    for (uint32_t rank = 0; rank < size; rank++) {
        must(ucc_context_create(lib, &(ucc_context_params_t){0}, config, &ranks[rank].context));
        ucc_context_h  context  = ranks[rank].context;
        const uint64_t machine  = (rank / ranks_a_machine + 1) * 0x9e3779b97f4a7c15;
        context->fdpass.machine = context->address->machine = machine;
        context->address->pid += (int32_t)rank;
        sprintf(context->address->host, "node%u", rank / ranks_a_machine);
        memcpy((void *)context->self->address, context->address, context->address->bytes);
    }
}

/* Lets the packets arrive that have been sent so far, or from now on all. */
static void deliver(bool all)
{
    for (uint32_t rank = 0; rank < size; rank++) {
        network_port_t *port = ranks[rank].context->service->state;
        port->due            = all ? UINT_MAX : port->queued;
    }
}

/* A message takes one hop. Returns the most memory that a rank has had, in the mean. */
static double make_team(void)
{
    double   peak = 0;
    unsigned hops = 0;
    for (uint32_t rank = 0; rank < size; rank++)
        must(tutti_team_ring_post(
            ranks[rank].context,
            &(tutti_ring_t){exchange, &ranks[(rank + 1) % size], rank, size, 1},
            &ranks[rank].team));
    for (bool open = true; open; peak = MAX(peak, heap())) {
        open = false;
        hops++;
        deliver(false);
        for (uint32_t rank = 0; rank < size; rank++) {
            const ucc_status_t status = ucc_team_create_test(ranks[rank].team);
            must(status);
            open |= status == UCC_INPROGRESS;
        }
    }
    deliver(true);
    printf("hops %u\n", hops);
    return peak;
}

static void check_sum(void)
{
    for (rank_t *rank = ranks; rank < ranks + size; rank++) {
        ucc_coll_args_t args = {.coll_type = UCC_COLL_TYPE_ALLREDUCE, .op = UCC_OP_SUM};
        rank->number         = (uint64_t)(rank - ranks);
        args.src.info        = args.dst.info =
            (ucc_coll_buffer_info_t){&rank->number, 1, UCC_DT_UINT64, UCC_MEMORY_TYPE_HOST};
        must(ucc_collective_init_and_post(&args, &rank->request, rank->team));
    }
    for (uint32_t done = 0; done < size;) {
        for (uint32_t rank = 0; rank < size; rank++)
            ucc_context_progress(ranks[rank].context);
        for (; done < size && ranks[done].request->status != UCC_INPROGRESS; done++) {
            if (ranks[done].number != (uint64_t)size * (size - 1) / 2)
                errx(1, "rank %u has the sum %lu", done, ranks[done].number);
        }
    }
}

/* A message to every rank, in no order, arrives only if each address is decoded as it was. */
static void check_addresses(const rank_t *sender)
{
    for (uint32_t i = 0; i < size; i++) {
        const uint32_t         rank = (uint32_t)(i * 7919ULL % size);
        tutti_transfer_args_t  args = {&i, sizeof(i), UCC_MEMORY_TYPE_HOST, .rank = rank};
        const tutti_address_t *due  = ranks[rank].context->address;
        ucc_coll_req_h         send, receive;
        uint32_t               got = ~i;
        must(tutti_send_init(&args, &send, sender->team));
        args = (tutti_transfer_args_t){&got, sizeof(got), UCC_MEMORY_TYPE_HOST,
                                       .rank = TUTTI_ANY_RANK};
        must(tutti_recv_init(&args, &receive, ranks[rank].team));
        must(ucc_collective_post(send));
        must(ucc_collective_post(receive));
        while (send->status == UCC_INPROGRESS || receive->status == UCC_INPROGRESS) {
            ucc_context_progress(ranks[rank].context);
            ucc_context_progress(sender->context);
        }
        if (got != i || memcmp(sender->team->members[rank].proc->address, due, due->bytes) != 0)
            errx(1, "rank %td has a wrong address of rank %u", sender - ranks, rank);
    }
}

static void report_network(void)
{
    network_port_t most  = {0};
    unsigned       peers = 0;
    for (const rank_t *rank = ranks; rank < ranks + size; rank++) {
        const network_port_t *port  = rank->context->service->state;
        unsigned              known = 0;
        for (const tutti_proc_t *proc = SLIST_FIRST(&rank->context->remote); proc;
             proc                     = SLIST_NEXT(proc, entry))
            known++;
        peers            = MAX(peers, known);
        most.sent        = MAX(most.sent, port->sent);
        most.received    = MAX(most.received, port->received);
        most.messages    = MAX(most.messages, port->messages);
        most.connections = MAX(most.connections, port->connections);
    }
    printf("sent %zu\nreceived %zu\nmessages %u\nconnections %u\nremote_peers %u\n", most.sent,
           most.received, most.messages, most.connections, peers);
}

int main(int argc, char **argv)
{
    struct rlimit files;
    if (argc != 3 || !(size = (uint32_t)strtoul(argv[1], NULL, 10)) || !strtoul(argv[2], NULL, 10))
        errx(2, "expected: RANKS RANKS_A_MACHINE");
    if (!(ranks = calloc(size, sizeof(*ranks))) || getrlimit(RLIMIT_NOFILE, &files) < 0 ||
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) < 0)
        err(1, "cannot start");

    open_contexts((uint32_t)strtoul(argv[2], NULL, 10));
    const double before = heap(), peak = make_team();
    printf("address %u\npeak %.0f\nkept %.0f\ndescriptors %.1f\n", ranks->context->address->bytes,
           peak - before, heap() - before, descriptors());
    report_network();
    check_sum();
    check_addresses(&ranks[size / 3]);
    fflush(stdout);
    _exit(0); /* A context's end waits by the clock. */
}
