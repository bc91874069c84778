/* The command line of ucc_perftest. */
#include "options.h"

#include "common/board.h"
#include "common/tool.h"

#include <getopt.h>
#include <limits.h>
#include <stdlib.h>

static const char options_help[] =
    "Usage: ucc_perftest [options]\n"
    "Times a collective and checks its results. Under mpirun or srun it joins the job.\n"
    "Numbers may end in K, M or G, which are powers of 1024. Names may be in any letter case.\n"
    "\n"
    "Options:\n"
    "  --ranks N    fork N ranks on this machine\n"
    "  -c NAME      any of the 16 collectives (allreduce)\n"
    "  -b COUNT     fewest elements in a block (128)\n"
    "  -e COUNT     most elements in a block (128, or -b if that is more)\n"
    "  -f FACTOR    from one count to the next (2)\n"
    "  -d TYPE      int8 to int128, uint8 to uint128, float16 to float128, bfloat16,\n"
    "               float8_e4m3, float8_e5m2, or float32_complex to float128_complex (float32)\n"
    "  -o OP        sum, prod, min, max or avg (sum)\n"
    "  -m MEMORY    host, cuda, cuda-mng, cuda-async, cuda-vmm, cuda-stitched,\n"
    "               cuda-vmm-private or cuda-stitched-private (host)\n"
    "  -r RANK      root (0)\n"
    "  -S SHIFT     move the root by this much after each call (0)\n"
    "  -i           in place\n"
    "  -p           persistent: one request, posted many times\n"
    "  -T           triggered: posted on a CUDA stream, and timed until that has gone on\n"
    "  -M MAP       none, local or global memory handles (none)\n"
    "  -n CALLS     timed calls (1000, or 200 from 64K elements on)\n"
    "  -w CALLS     warm-up calls (100, or 20 from 64K elements on)\n"
    "  -N NUMBER    accepted as in UCC, where it has no effect on collectives either\n"
    "  --iteration-mode isolated|streaming\n"
    "               with or without a barrier between calls (isolated)\n"
    "  --gen exp:min=N[@max=N]\n"
    "               as -b and -e\n"
    "  --gen file:name=PATH[@nrep=N]\n"
    "               the counts of an alltoallv, from a file\n"
    "  --gen matrix:[kind=K][@token_size=KB][@num_tokens=N][@tgt_group_size=N][@nrep=N]"
    "[@shuffle=1]\n"
    "               the counts of an alltoallv, drawn at random\n"
    "  --seed N     for --gen matrix (0)\n"
    "  -F           print bus bandwidth too\n"
    "  --histogram  draw the spread of the calls' times\n"
    "  --json       print JSON in place of the table\n"
    "  --tune[=FILE]\n"
    "               time every algorithm (of -c, if given), and write the winners to FILE "
    "(ucc.conf)\n"
    "  -h, --help   this text\n";

enum {
    OPTIONS_RANKS = 256,
    OPTIONS_GEN,
    OPTIONS_SEED,
    OPTIONS_MODE,
    OPTIONS_HISTOGRAM,
    OPTIONS_JSON,
    OPTIONS_TUNE,
};

static const struct option options_long[] = {
    {"ranks", required_argument, NULL, OPTIONS_RANKS},
    {"gen", required_argument, NULL, OPTIONS_GEN},
    {"seed", required_argument, NULL, OPTIONS_SEED},
    {"iteration-mode", required_argument, NULL, OPTIONS_MODE},
    {"histogram", no_argument, NULL, OPTIONS_HISTOGRAM},
    {"json", no_argument, NULL, OPTIONS_JSON},
    {"tune", optional_argument, NULL, OPTIONS_TUNE},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static const char *const options_maps[]        = {"none", "local", "global"};
static const char *const options_modes[]       = {"isolated", "streaming"};
static const uint64_t    OPTIONS_MOST_ELEMENTS = 1ULL << 40, OPTIONS_MOST_CALLS = 1 << 26;

/* Returns whether the flag describes the call. */
static bool options_take_shape(call_shape_t *shape, int flag, const char *text)
{
    switch (flag) {
    case 'c':
        shape->collective = &call_collectives[TOOL_PARSE_NAME("-c", text, call_collectives)];
        return true;
    case 'd':
        shape->type = &pattern_types[TOOL_PARSE_NAME("-d", text, pattern_types)];
        return true;
    case 'o':
        shape->op = &pattern_ops[TOOL_PARSE_NAME("-o", text, pattern_ops)];
        return true;
    case 'm':
        shape->memory = TOOL_PARSE_NAME("-m", text, buffer_kinds);
        return true;
    case 'r':
        shape->root = (int)tool_parse_number("-r", text, 0, INT_MAX);
        return true;
    case 'i':
        shape->in_place = true;
        return true;
    default:
        return false;
    }
}

static void options_take(options_t *options, int flag, const char *text)
{
    switch (flag) {
    case 'b':
        options->min_count = tool_parse_number("-b", text, 0, OPTIONS_MOST_ELEMENTS);
        break;
    case 'e':
        options->max_count = tool_parse_number("-e", text, 0, OPTIONS_MOST_ELEMENTS);
        break;
    case 'f':
        options->factor = tool_parse_number("-f", text, 2, 1 << 20);
        break;
    case 'n':
        options->small.timed = tool_parse_number("-n", text, 1, OPTIONS_MOST_CALLS);
        options->large.timed = options->small.timed;
        break;
    case 'w':
        options->small.warmup = tool_parse_number("-w", text, 0, OPTIONS_MOST_CALLS);
        options->large.warmup = options->small.warmup;
        break;
    case 'N':
        tool_parse_number("-N", text, 0, INT_MAX);
        break;
    case 'S':
        options->root_shift = (int)tool_parse_number("-S", text, 0, INT_MAX / 2);
        break;
    case 'M':
        options->map = TOOL_PARSE_NAME("-M", text, options_maps);
        break;
    case 'p':
        options->persistent = true;
        break;
    case 'T':
        options->triggered = true;
        break;
    case 'F':
        options->bandwidth = true;
        break;
    case OPTIONS_RANKS:
        options->ranks = (int)tool_parse_number("--ranks", text, 1, BOARD_MAX_RANKS);
        break;
    case OPTIONS_GEN:
        options->generator = text;
        break;
    case OPTIONS_SEED:
        options->seed = tool_parse_number("--seed", text, 0, UINT64_MAX);
        break;
    case OPTIONS_MODE:
        options->streaming = TOOL_PARSE_NAME("--iteration-mode", text, options_modes);
        break;
    case OPTIONS_HISTOGRAM:
        options->histogram = true;
        break;
    case OPTIONS_JSON:
        options->json = true;
        break;
    case OPTIONS_TUNE:
        options->tune = text ? text : "ucc.conf";
        break;
    case 'h':
        fputs(options_help, stdout);
        exit(0);
    default: /* getopt has named the flag. */
        tool_die("-h lists the options");
    }
}

static void options_check(const options_t *options)
{
    const call_shape_t *shape = &options->shape;
    const bool          order = shape->op->op == UCC_OP_MIN || shape->op->op == UCC_OP_MAX;
    if (options->max_count < options->min_count)
        tool_die("-e %zu is below -b %zu", options->max_count, options->min_count);
    if (options->triggered && shape->memory == BUFFER_HOST)
        tool_die("-T posts on a CUDA stream, so it needs GPU memory, such as -m cuda");
    if (options->persistent && options->root_shift)
        tool_die("-S cannot move the root of a persistent request (-p)");
    if (shape->collective->reduces && order && shape->type->number == PATTERN_COMPLEX)
        tool_die("-o %s: complex numbers have no order", shape->op->name);
}

options_t options_parse(int argc, char **argv)
{
    enum { USUAL_COUNT = 128 };
    options_t options = {.shape     = {.type = pattern_types, .op = pattern_ops},
                         .min_count = SIZE_MAX,
                         .max_count = SIZE_MAX,
                         .factor    = 2,
                         .small     = {100, 1000},
                         .large     = {20, 200}};
    for (int flag; (flag = getopt_long(argc, argv, "c:b:e:d:f:m:n:w:o:N:r:S:M:iphFT", options_long,
                                       NULL)) != -1;)
        if (!options_take_shape(&options.shape, flag, optarg))
            options_take(&options, flag, optarg);
    if (optind < argc)
        tool_die("'%s' is not an option; -h lists them", argv[optind]);

    options.one_collective = options.shape.collective;
    if (!options.one_collective)
        options.shape.collective = &call_collectives[0];
    if (options.min_count == SIZE_MAX)
        options.min_count = options.max_count < USUAL_COUNT ? options.max_count : USUAL_COUNT;
    if (options.max_count == SIZE_MAX)
        options.max_count = options.min_count > USUAL_COUNT ? options.min_count : USUAL_COUNT;
    options_check(&options);
    return options;
}
