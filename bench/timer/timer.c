/* The one timing loop. Rank 0 reads a cell from each line of its input and prints its time.
 *
 *   timer fork|FILE RANKS host|gpu     forks the ranks, or under mpirun meets the others in FILE
 *   in:   COLLECTIVE BYTES MEMORY STYLE MICROSECONDS_TO_SPEND [DATATYPE]
 *   out:  "@ time MEDIAN_US CALLS BYTES_SENT_PER_CALL LIBRARY", "@ refused WHY" or "@ wrong WHY"
 *
 * Between lines the ranks sleep, so several timers can take turns on the same cores. */
#include "common/gpu.h"
#include "common/tool.h"
#include "contender.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    TIMER_MAX_CALLS     = 1 << 16,
    TIMER_MIN_CALLS     = 3,
    TIMER_OVERRUN       = 8, /* past this many budgets, one timed call is enough */
    TIMER_LASTING_BYTES = 256 << 20,
    TIMER_COPIES        = 8, /* queued together, so that the launch hides behind them */
};

static const char *const timer_styles[STYLES] = {
    "plain",  "unknown",  "mappable", "kernel",       "straggling", "triggered", "kernel-triggered",
    "behind", "pipeline", "crowd",    "crowd-tagged", "pingpong",   "team",      "copy"};

typedef struct {
    size_t collective, bytes, memory, style, type;
} timer_cell_t;

typedef struct {
    timer_cell_t cell;
    double       budget; /* seconds; zero ends the program */
} timer_order_t;

static board_t timer_board;
static call_t  timer_call;
static size_t  timer_salt;

static timer_order_t timer_read_order(void)
{
    char collective[32], bytes[32], memory[32], style[32], budget[32], type[32] = "float32",
                                                                       line[256];
    if (!fgets(line, sizeof(line), stdin) ||
        sscanf(line, "%31s %31s %31s %31s %31s %31s", collective, bytes, memory, style, budget,
               type) < 5)
        return (timer_order_t){0};
    return (timer_order_t){{TOOL_PARSE_NAME("collective", collective, call_collectives),
                            tool_parse_number("bytes", bytes, 0, 1ULL << 40),
                            TOOL_PARSE_NAME("memory", memory, buffer_kinds),
                            TOOL_PARSE_NAME("style", style, timer_styles),
                            TOOL_PARSE_NAME("datatype", type, pattern_types)},
                           1e-6 * (double)tool_parse_number("budget", budget, 1, 1ULL << 40)};
}

/* Plain GPU memory is never freed: UCC and UCX keep stale handles to it, and then fail or hang. */
static void timer_use_lasting_buffers(call_t *call)
{
    static buffer_t lasting[2];
    for (int side = 0; side < 2; side++) {
        buffer_t    *buffer = side ? &call->dst : &call->src;
        const size_t bytes  = buffer->bytes;
        buffer_free(buffer);
        if (lasting[side].bytes < bytes)
            lasting[side] = buffer_alloc(BUFFER_CUDA, MAX(bytes, TIMER_LASTING_BYTES));
        *buffer       = lasting[side];
        buffer->bytes = bytes;
    }
    call_describe(call);
}

static void timer_drop_call(void)
{
    if (timer_call.shape.memory == BUFFER_CUDA)
        timer_call.src = timer_call.dst = (buffer_t){0};
    if (timer_call.size && contender.release)
        contender.release(&timer_call);
    call_destroy(&timer_call);
}

/* Buffers last from round to round of one cell. Returns whether they are new. */
static bool timer_prepare(const timer_cell_t *cell)
{
    static timer_cell_t current;
    if (timer_call.size && !memcmp(cell, &current, sizeof(current)))
        return false;
    const call_collective_t *collective = &call_collectives[cell->collective];
    const pattern_type_t    *type       = &pattern_types[cell->type];
    const size_t block = cell->bytes / type->bytes / call_blocks(collective, timer_board.size);
    const call_shape_t shape = {.collective = collective,
                                .type       = type,
                                .op         = &pattern_ops[0],
                                .memory     = cell->memory,
                                .block      = block ? block : 1};
    timer_drop_call();
    current    = *cell;
    timer_call = call_create(&shape, timer_board.rank, timer_board.size);
    if (cell->memory == BUFFER_CUDA)
        timer_use_lasting_buffers(&timer_call);
    if (contender.adopt)
        contender.adopt(&timer_call, cell->style);
    return true;
}

/* Bytes that this machine has put on its link. */
static double timer_bytes_sent(void)
{
    char  text[32] = "0";
    FILE *counter  = fopen("/sys/class/net/eth0/statistics/tx_bytes", "r");
    if (counter) {
        if (!fgets(text, sizeof(text), counter))
            text[0] = '\0';
        fclose(counter);
    }
    return strtod(text, NULL);
}

static void timer_copy(void)
{
    for (int i = 0; i < TIMER_COPIES; i++)
        gpu_copy(timer_call.dst.data, timer_call.src.data, timer_call.src.bytes);
    gpu_wait();
}

/* Times one call on every rank. Returns what the slowest took, or infinity if any failed. */
static double timer_time_call(style_t style, const char **failure)
{
    if (timer_call.shape.memory == BUFFER_HOST) {
        call_write(&timer_call, ++timer_salt);
    } else if (style == STYLE_KERNEL || style == STYLE_STRAGGLING ||
               style == STYLE_KERNEL_TRIGGERED) {
        gpu_rewrite(call_input(&timer_call));
        gpu_wait();
    }
    if (style != STYLE_STRAGGLING)
        board_max(&timer_board, 0, NULL);

    double start = tool_now();
    if (style != STYLE_COPY)
        *failure = contender.run(&timer_call, style);
    else
        timer_copy();
    const double end = tool_now();
    if (contender.settle)
        contender.settle();

    if (style == STYLE_STRAGGLING)
        start = board_max(&timer_board, start, contender.progress);
    const double took = (end - start) / (style == STYLE_COPY ? TIMER_COPIES : 1);
    return board_max(&timer_board, *failure ? INFINITY : took, contender.progress);
}

/* If any rank has a complaint, the highest such rank gives the answer. */
static bool timer_complain(const char *verdict, const char *complaint)
{
    const int speaker = (int)board_max(&timer_board, complaint ? timer_board.rank : -1, NULL);
    if (speaker == timer_board.rank)
        printf("@ %s %s\n", verdict, complaint);
    return speaker >= 0;
}

static void timer_measure(const timer_order_t *order)
{
    static double times[TIMER_MAX_CALLS];
    const style_t style   = order->cell.style;
    const bool    fresh   = timer_prepare(&order->cell);
    const size_t  warmup  = fresh ? TIMER_MIN_CALLS : 0;
    const double  sent    = timer_bytes_sent();
    const char   *failure = NULL;
    double        start = tool_now(), spent = 0;
    size_t        calls = 0, timed = 0;

    if (order->cell.memory != BUFFER_HOST)
        call_write(&timer_call, ++timer_salt);
    /* UCC can hang if it has to open a handle while its triggered kernel runs. */
    if (fresh && style_triggers(style))
        timer_time_call(STYLE_PLAIN, &failure);
    while (timed < TIMER_MAX_CALLS) {
        const double took = timer_time_call(style, &failure);
        if (isinf(took))
            break;
        /* The first call on new buffers is off the clock. Then a fifth of the budget warms up. */
        if (++calls == 1 && fresh)
            start = tool_now();
        else if (took > order->budget || (calls > warmup && spent > order->budget / 5))
            times[timed++] = took;
        spent = board_max(&timer_board, tool_now() - start, NULL);
        if (timed && spent > order->budget * (timed < TIMER_MIN_CALLS ? TIMER_OVERRUN : 1))
            break;
    }

    const char *library = contender.served_by ? contender.served_by(calls) : NULL;
    if (timer_complain("refused", failure) ||
        timer_complain("wrong", style < STYLE_TEAM ? call_check(&timer_call, timer_salt) : NULL))
        return;
    if (board_max(&timer_board, !library, NULL) > 0)
        library = "-";
    if (timer_board.rank == 0)
        printf("@ time %.4f %zu %.0f %s\n", 1e6 * tool_median(times, timed), timed,
               (timer_bytes_sent() - sent) / (double)calls, library);
}

static int timer_launched_rank(int size)
{
    const char *open_mpi = getenv("OMPI_COMM_WORLD_RANK"), *mpich = getenv("PMI_RANK");
    if (!open_mpi && !mpich)
        tool_die("no launcher has given this process a rank");
    return (int)tool_parse_number("rank", open_mpi ? open_mpi : mpich, 0, size - 1);
}

int main(int argc, char **argv)
{
    if (argc != 4)
        tool_die("expected: fork|FILE RANKS host|gpu");
    const int size = (int)tool_parse_number("ranks", argv[2], 1, BOARD_MAX_RANKS);
    setvbuf(stdout, NULL, _IOLBF, 0);
    timer_board = strcmp(argv[1], "fork") ? board_join(argv[1], timer_launched_rank(size), size)
                                          : board_fork(size);
    board_place(&timer_board);
    const char *no_gpu = strcmp(argv[3], "gpu") ? NULL : gpu_open(timer_board.rank);
    if (no_gpu)
        tool_die("%s", no_gpu);
    contender.open(&timer_board);
    board_max(&timer_board, 0, contender.progress);
    if (timer_board.rank == 0)
        puts("@ ready");

    for (;;) {
        timer_order_t order = timer_board.rank ? (timer_order_t){0} : timer_read_order();
        board_announce(&timer_board, &order, sizeof(order));
        if (order.budget == 0)
            break;
        board_place(&timer_board); /* Ranks that wake together may all land on one core. */
        timer_measure(&order);
    }
    timer_drop_call();
    contender.close();
    return 0;
}
