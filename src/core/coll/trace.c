/* UCC_COLL_TRACE, UCC_TRACE_FILE and UCC_SUMMARY. The timeline is in the Trace Event format, as an
 * array that may lack its end, so the file of a rank that was killed still opens. */
#include "core/coll/trace.h"
#include "core/coll/open_mpi.h"
#include "core/coll/request.h"

#include "utils/launcher.h"
#include "utils/log.h"
#include "utils/names.h"

#include <jansson.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>

typedef struct tutti_trace {
    FILE    *file;
    double   epoch; /* Turns our clock into the wall's, which ranks on other machines share. */
    uint64_t events, failed;
    uint64_t calls[TUTTI_COLL_TYPE_COUNT];
    double   seconds[TUTTI_COLL_TYPE_COUNT];
} tutti_trace_t;

/* For `tutti --summary`. The layer on MPI prints its own, which has the MPI's calls too. */
static bool trace_wants_table(ucc_context_h context)
{
    return tutti_launcher_wants_summary() && tutti_launcher_speaks() && !tutti_under_mpi(context);
}

ucc_status_t tutti_trace_open(ucc_context_h context)
{
    const tutti_core_settings_t *settings = context->settings;
    struct timespec              wall;
    char                         path[PATH_MAX];

    if (context->is_proxy) /* Its owner traces these calls as enqueued ones. */
        return UCC_OK;
    if (!settings->coll_trace && !settings->summary && !*settings->trace_file &&
        !trace_wants_table(context))
        return UCC_OK;
    tutti_trace_t *trace = context->trace = calloc(1, sizeof(*trace));
    if (!trace)
        return tutti_fail(UCC_ERR_NO_MEMORY, "out of memory for a trace");
    if (!*settings->trace_file)
        return UCC_OK;
    clock_gettime(CLOCK_REALTIME, &wall);
    trace->epoch = (double)wall.tv_sec + 1e-9 * (double)wall.tv_nsec - tutti_now();
    if (snprintf(path, sizeof(path), "%s.%d.%08x.json", settings->trace_file, context->address->pid,
                 (unsigned)context->id) >= (int)sizeof(path) ||
        !(trace->file = fopen(path, "we")))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "UCC_TRACE_FILE: cannot write %s: %m", path);
    return UCC_OK;
}

static void trace_summary(ucc_context_h context)
{
    char line[TUTTI_MAX_TLS * 64] = "";
    int  length                   = 0;
    for (unsigned i = 0; i < context->n_transports; i++) {
        const tutti_transport_t *transport = &context->transports[i];
        if (transport->served)
            length += sprintf(line + length, "tl/%.24s served %lu, ", transport->component->name,
                              transport->served);
    }
    tutti_print("summary of calls: %s%lu failed, %lu refused", line, context->trace->failed,
                context->refused);
}

static void trace_table(ucc_context_h context)
{
    const tutti_trace_t *trace  = context->trace;
    uint64_t             served = 0;
    for (unsigned i = 0; i < TUTTI_COLL_TYPE_COUNT; i++)
        served += trace->calls[i];
    fprintf(stderr, "tutti: served %lu of the %lu collective calls of process %d\n", served,
            served + trace->failed + context->refused, context->address->pid);
    for (unsigned i = 0; i < TUTTI_COLL_TYPE_COUNT; i++) {
        if (trace->calls[i])
            fprintf(stderr, "tutti:   %-20s %12lu calls %12.6f s\n", tutti_coll_names[i],
                    trace->calls[i], trace->seconds[i]);
    }
}

void tutti_trace_close(ucc_context_h context)
{
    tutti_trace_t *trace = context->trace;
    if (!trace)
        return;
    if (context->settings->summary)
        trace_summary(context);
    if (trace_wants_table(context))
        trace_table(context);
    if (trace->file &&
        (fputs(trace->events ? "\n]\n" : "[]\n", trace->file) < 0) | fclose(trace->file))
        tutti_fail(UCC_ERR_IO_ERROR, "UCC_TRACE_FILE: cannot write the timeline: %m");
    free(trace);
    context->trace = NULL;
}

void tutti_trace_post(tutti_request_t *request)
{
    request->started_at = request->polled_at = tutti_now();
    request->waited                          = 0;
    request->waited_for                      = TUTTI_NO_RANK;
    request->choice                          = (tutti_choice_t){0};
    request->carrier                         = NULL;
}

void tutti_trace_wait(tutti_request_t *request, bool moved)
{
    uint32_t ranks[TUTTI_MAX_AWAITED];
    if (!request->team->context->trace->file || request->whole)
        return;
    const double now = tutti_now();
    if (!moved && tutti_awaited_ranks(request, ranks)) {
        request->waited += now - request->polled_at;
        request->waited_for = ranks[0];
    }
    request->polled_at = now;
}

/* JSON is UTF-8, and a host's or a team's name may be any bytes. One that is not UTF-8 is read as
 * Latin-1, in which every byte is a character. */
static json_t *trace_name(const char *name)
{
    char    converted[2 * TUTTI_LABEL_NAME_BYTES];
    size_t  length = 0;
    json_t *text   = json_string(name);
    if (text)
        return text;
    for (const uint8_t *byte = (const uint8_t *)name; *byte && length + 2 <= sizeof(converted);
         byte++) {
        if (*byte >= 0x80)
            converted[length++] = (char)(0xc0 | *byte >> 6);
        converted[length++] = (char)(*byte >= 0x80 ? *byte & 0xbf : *byte);
    }
    return json_stringn(converted, length);
}

static void trace_event(const tutti_request_t *request, ucc_status_t status, const char *tl,
                        const char *algorithm)
{
    ucc_team_h     team  = request->team;
    tutti_trace_t *trace = team->context->trace;
    char           id[17];

    snprintf(id, sizeof(id), "%016lx", team->id);
    json_t *event =
        json_pack("{ss ss sf sf si si s{ss sI so sI sI ss ss ss sf sI}}", "name",
                  tutti_coll_name(request->call.type), "ph", "X", "ts",
                  1e6 * (trace->epoch + request->started_at), "dur",
                  1e6 * (tutti_now() - request->started_at), "pid", team->context->address->pid,
                  "tid", 0, "args", "team", id, "rank", (json_int_t)team->rank, "host",
                  trace_name(team->context->address->host), "call",
                  (json_int_t)(request->tagged ? 0 : request->call.seq), "bytes",
                  (json_int_t)request->call.bytes, "tl", tl, "algorithm", algorithm, "status",
                  ucc_status_string(status), "waited_us", 1e6 * request->waited, "waited_for",
                  request->waited_for == TUTTI_NO_RANK ? -1 : (json_int_t)request->waited_for);
    if (event && team->label) {
        json_t *args = json_object_get(event, "args");
        json_object_set_new(args, "group", trace_name(team->label->name));
        json_object_set_new(args, "job_rank", json_integer(tutti_job_rank(team, team->rank)));
    }
    if (event) {
        fputs(trace->events++ ? ",\n" : "[\n", trace->file);
        json_dumpf(event, trace->file, JSON_COMPACT | JSON_ENSURE_ASCII);
        fflush(trace->file); /* A forked child must find nothing to flush a second time. */
    }
    json_decref(event);
}

void tutti_trace_enqueued(const tutti_request_t *request)
{
    request->team->streams->transport->served++;
    request->team->context->trace->calls[__builtin_ctz(request->call.type)]++;
}

void tutti_trace_call(const tutti_request_t *request, ucc_status_t status)
{
    ucc_team_h         team    = request->team;
    ucc_context_h      context = team->context;
    const bool         direct  = request->state == TUTTI_REQUEST_DIRECT;
    tutti_transport_t *transport =
        direct ? request->route->direct[request->stage]->transport : request->route->remote;
    const char *algorithm =
        request->choice.algorithm ? tutti_algorithm_name(request->choice.algorithm) : "direct";
    char text[TUTTI_CALL_TEXT];

    if (request->state == TUTTI_REQUEST_ENQUEUED) {
        transport = team->streams->transport;
        algorithm = "enqueued";
    }
    if (status != UCC_OK)
        context->trace->failed += !request->whole;
    else if (transport && request->state != TUTTI_REQUEST_HIERARCHY)
        transport->served++;
    if (request->whole) {
        if (!request->whole->carrier || !team->one_machine)
            request->whole->carrier = transport;
        return;
    }
    if (status == UCC_OK) {
        const int coll = __builtin_ctz(request->call.type);
        context->trace->calls[coll]++;
        context->trace->seconds[coll] += tutti_now() - request->started_at;
    }
    if (request->carrier) {
        transport = request->carrier;
        algorithm = "hierarchy";
    }
    const char *tl = transport ? transport->component->name : "none";
    if (context->settings->coll_trace)
        tutti_print("%s: %s: tl/%s, %s: %s",
                    tutti_rank_text(team, team->rank, TUTTI_RANK_OF_SIZE).text,
                    tutti_signature_text(team, request->signature, text), tl, algorithm,
                    ucc_status_string(status));
    if (context->trace->file)
        trace_event(request, status, tl, algorithm);
}
