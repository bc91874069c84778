/* Writes a window through the cache or past it, whichever is faster.
 *
 * A store through the cache must first take its line back from those who read it last. Within a die
 * that is cheap. Between two dies of a Zen 3, a bcast of 1 MiB takes 157 us so, and 62 us through
 * memory. A guest cannot see where its cores lie, and they move, so the writer times itself. */
#include "components/tl/shm/shm.h"

/* One write in so many is timed. */
#define TUNER_SAMPLE 8
/* The other way is tried at doubling intervals, up to this one. It takes twice as long at worst. */
#define TUNER_LAST_TRIAL 128
/* Readers are slower through memory, which the writer's clock does not show. On Zen 3 the writer
 * gains up to 35 ps a byte within a die, where the call loses, and 100 to 190 between dies. */
#define TUNER_HANDICAP 60e-12F
/* An interrupt can make a write slow, but nothing makes it fast. So costs fall at once, and rise
 * by steps of this factor. */
#define TUNER_RISE 1.5F

static void tuner_note(shm_tuner_t *tuner, bool streamed, float cost)
{
    float *known = &tuner->cost[streamed];
    *known       = *known > 0 ? MIN(cost, *known * TUNER_RISE) : cost;

    const bool streams =
        tuner->cost[true] > 0 && tuner->cost[true] + TUNER_HANDICAP < tuner->cost[false];
    if (streams != tuner->streams)
        tuner->writes = 0;
    tuner->streams = streams;
}

static unsigned tuner_class(size_t bytes)
{
    return MIN(63 - (unsigned)__builtin_clzll(bytes / SHM_TUNED_BYTES), SHM_TUNERS - 1);
}

static bool tuner_tries(uint32_t write)
{
    return write >= TUNER_SAMPLE && (powerof2(write) || write % TUNER_LAST_TRIAL == 0);
}

static bool tuner_times(uint32_t write)
{
    return tuner_tries(write) || write % TUNER_SAMPLE == TUNER_SAMPLE / 2;
}

bool shm_tuner_needs_next(const shm_team_t *team, size_t bytes)
{
    if (bytes < SHM_TUNED_BYTES)
        return false;
    const shm_tuner_t *tuner = &team->tuners[tuner_class(bytes)];
    return tuner->streams || tuner_times(tuner->writes + 1);
}

ucc_status_t shm_put_tuned(const tutti_mc_t *host, shm_tuner_t *tuners, void *to, const void *from,
                           size_t bytes)
{
    shm_tuner_t   *tuner   = &tuners[tuner_class(bytes)];
    const uint32_t write   = ++tuner->writes;
    const bool     streams = tuner->streams != tuner_tries(write);
    const bool     timed   = tuner_times(write);
    const double   start   = timed ? tutti_now() : 0;

    const ucc_status_t status = host->copy(to, from, bytes, streams ? TUTTI_COPY_STREAM : 0);
    if (timed)
        tuner_note(tuner, streams, (float)(tutti_now() - start) / (float)bytes);
    return status;
}
