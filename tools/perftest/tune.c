/* ucc_perftest --tune: finds where an algorithm beats the default choice, and writes a ucc.conf.
 *
 * Each algorithm is forced in a context of its own, which takes turns with one of default settings.
 * Every rank sees the same times, so all take the same steps. */
#include "tune.h"

#include "common/tool.h"
#include "measure.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucc/api/tutti_ext.h>
#include <unistd.h>

enum { TUNE_SIZES = 7, TUNE_TURNS = 3, TUNE_BAR = 40, TUNE_MOST_CALLS = 200 };
static const double TUNE_MARGIN = 0.9, TUNE_TURN_MICROSECONDS = 10000;

typedef struct {
    const char *algorithm; /* null where the default stays */
    double      ratio;     /* of its time to the default's */
} tune_winner_t;

typedef struct {
    const options_t      *options;
    const launcher_job_t *job;
    session_t             usual;
    tune_winner_t         winners[CALL_COLLECTIVES][TUNE_SIZES];
    size_t                done, total;
} tune_t;

/* 64 B, 512 B, ... 16 MiB. */
static size_t tune_bytes(int size)
{
    return (size_t)64 << 3 * size;
}

static int tune_sizes(const call_collective_t *collective)
{
    return collective->src == CALL_NOTHING ? 1 : TUNE_SIZES;
}

/* The collective's algorithms but for aliases and those that would change a reduction's bits, and
 * none where that leaves no choice. */
static json_t *tune_candidates(const json_t *description, const call_collective_t *collective)
{
    const json_t *all =
        json_object_get(json_object_get(description, "algorithms"), collective->name);
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(all); i++) {
        const json_t *algorithm = json_array_get(all, i);
        const char   *help      = json_string_value(json_object_get(algorithm, "help"));
        if (strncmp(help, "runs as ", strlen("runs as ")) != 0 &&
            json_is_true(json_object_get(algorithm, "same_bits")))
            json_array_append(names, json_object_get(algorithm, "name"));
    }
    if (json_array_size(names) < 2)
        json_array_clear(names);
    return names;
}

static void tune_show_progress(const tune_t *tuner, const char *collective, const char *algorithm)
{
    char         bar[TUNE_BAR + 1] = "";
    const bool   terminal          = isatty(STDERR_FILENO);
    const size_t filled            = TUNE_BAR * tuner->done / tuner->total;
    if (tuner->usual.rank != 0)
        return;
    memset(bar, '.', TUNE_BAR);
    memset(bar, '#', filled);
    fprintf(stderr, "[%s] %3zu%% %s %s%s", bar, 100 * tuner->done / tuner->total, collective,
            algorithm,
            terminal && tuner->done < tuner->total ? "\033[K\r"
            : terminal                             ? "\033[K\n"
                                                   : "\n");
}

static double tune_time(session_t *session, const options_t *options, const step_t *step)
{
    const measurement_t row = measure(session, options, step);
    free(row.times);
    return row.median;
}

/* The forced time over the default's, in the worst turn. A turn without a clear win is the last. */
static double tune_duel(tune_t *tuner, session_t *forced, const call_collective_t *collective,
                        int size)
{
    options_t    options = *tuner->options;
    const size_t blocks  = call_blocks(collective, forced->size);
    const size_t block   = tune_bytes(size) / options.shape.type->bytes / blocks;
    const step_t step    = {.block = block};
    double       worst   = 0;
    if (!block)
        return 1;

    options.shape.collective = collective;
    options.small = options.large = (options_calls_t){.timed = size < TUNE_SIZES / 2 ? 20 : 1};
    for (int turn = 0; turn < TUNE_TURNS && worst <= TUNE_MARGIN; turn++) {
        const double usual  = tune_time(&tuner->usual, &options, &step);
        worst               = fmax(worst, tune_time(forced, &options, &step) / usual);
        options.small.timed = options.large.timed =
            (size_t)fmin(TUNE_MOST_CALLS, 1 + TUNE_TURN_MICROSECONDS / usual);
    }
    return worst;
}

static void tune_try(tune_t *tuner, size_t index, const char *algorithm)
{
    const call_collective_t *collective = &call_collectives[index];
    const int                ranks      = tuner->usual.size;
    char                     rule[128];
    tune_show_progress(tuner, collective->name, algorithm);
    snprintf(rule, sizeof(rule), "%s:[%d-%d]:@%s", collective->name, ranks, ranks, algorithm);

    session_t forced = session_open(tuner->job->oob, tuner->job->crowded, rule);
    for (int size = 0; size < tune_sizes(collective); size++) {
        tune_winner_t *winner = &tuner->winners[index][size];
        const double   ratio  = tune_duel(tuner, &forced, collective, size);
        if (ratio <= (winner->algorithm ? winner->ratio : TUNE_MARGIN))
            *winner = (tune_winner_t){algorithm, ratio};
    }
    session_close(&forced);
    tuner->done++;
}

/* A size stands for those up to about halfway to its neighbours. Returns the number of rules. */
static int tune_write_rules(const tune_t *tuner, FILE *rules, FILE *comments)
{
    const int ranks = tuner->usual.size;
    int       count = 0;
    for (size_t index = 0; index < CALL_COLLECTIVES; index++) {
        const call_collective_t *collective = &call_collectives[index];
        for (int size = 0; size < tune_sizes(collective); size++) {
            const tune_winner_t *winner   = &tuner->winners[index][size];
            char                 most[32] = "inf";
            if (!winner->algorithm)
                continue;
            if (size + 1 < tune_sizes(collective))
                snprintf(most, sizeof(most), "%zu", 3 * tune_bytes(size) - 1);
            fprintf(rules, "%s%s:%zu-%s:[%d-%d]:@%s", count++ ? "#" : "", collective->name,
                    size ? 3 * tune_bytes(size - 1) : 0, most, ranks, ranks, winner->algorithm);
            fprintf(comments, "# %s of %zu bytes: %s took at most %.0f%% of the default's time\n",
                    collective->name, collective->src ? tune_bytes(size) : 0, winner->algorithm,
                    100 * winner->ratio);
        }
    }
    return count;
}

static void tune_write(const tune_t *tuner, const char *path)
{
    char  *rules;
    size_t bytes;
    FILE  *file = fopen(path, "wx"), *stream = open_memstream(&rules, &bytes);
    if (!file || !stream)
        tool_die("cannot write %s: %m", path);
    fprintf(file, "# Written by ucc_perftest --tune, for teams of %d ranks.\n", tuner->usual.size);
    const int count = tune_write_rules(tuner, stream, file);
    fclose(stream);
    if (count)
        fprintf(file, "UCC_TL_SHM_TUNE = %s\nUCC_TL_UCP_TUNE = %s\n", rules, rules);
    else
        fputs("# No algorithm clearly beat the default choice.\n", file);
    free(rules);
    if (fclose(file))
        tool_die("cannot write %s: %m", path);
    printf("Wrote %s with %d rules. To use it, set UCC_CONFIG_FILE to its path.\n", path, count);
}

void tune_check_path(const char *path)
{
    FILE *file = fopen(path, "wx");
    if (!file)
        tool_die("--tune cannot create %s: %m", path);
    fclose(file);
    unlink(path);
}

void tune(const options_t *options, const launcher_job_t *job)
{
    tune_t tuner = {
        .options = options, .job = job, .usual = session_open(job->oob, job->crowded, "")};
    json_t *candidates[CALL_COLLECTIVES];
    char   *text;

    session_require("listing the algorithms", tutti_describe(NULL, &text));
    json_t *description = json_loads(text, 0, NULL);
    free(text);
    for (size_t i = 0; i < CALL_COLLECTIVES; i++) {
        candidates[i] = tune_candidates(description, &call_collectives[i]);
        if (options->one_collective && options->shape.collective != &call_collectives[i])
            json_array_clear(candidates[i]);
        tuner.total += json_array_size(candidates[i]);
    }
    if (!tuner.total)
        tool_die("--tune: %s has only one algorithm", options->shape.collective->name);

    for (size_t i = 0; i < CALL_COLLECTIVES; i++) {
        for (size_t k = 0; k < json_array_size(candidates[i]); k++)
            tune_try(&tuner, i, json_string_value(json_array_get(candidates[i], k)));
        json_decref(candidates[i]);
    }
    tune_show_progress(&tuner, "done", "");
    if (tuner.usual.rank == 0)
        tune_write(&tuner, options->tune);
    json_decref(description);
    session_close(&tuner.usual);
}
