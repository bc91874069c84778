/* What the library says about itself, as JSON. ucc_info only lays it out. */
#include "algorithms/hierarchy_cost.h"
#include "core/coll/args.h"
#include "core/coll/fabric.h"
#include "core/coll/select.h"
#include "core/mem/memory.h"
#include "core/wireup/transport.h"
#include "utils/names.h"
#include "utils/text.h"

#include <ucc/api/tutti_ext.h>

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define REPORT_MAX_RANKS (1U << 20)
#define REPORT_MAX_BYTES ((size_t)1 << 40)

/* A path or a plugin's text need not be UTF-8, which JSON must be. */
static json_t *report_text(const char *text)
{
    if (!text)
        return json_null();
    json_t *string = json_string(text);
    char   *ascii  = string ? NULL : strdup(text);

    for (char *at = ascii; at && *at; at++)
        if (*at & 0x80)
            *at = '?';
    if (ascii)
        string = json_string(ascii);
    free(ascii);
    return string;
}

static ucc_status_t report_finish(json_t *report, char **json)
{
    *json = json_dumps(report, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
    json_decref(report);
    return *json ? UCC_OK : tutti_fail(UCC_ERR_NO_MEMORY, "no memory for a report");
}

static json_t *report_colls(uint64_t mask)
{
    json_t *names = json_array();

    for (unsigned i = 0; i < TUTTI_COLL_TYPE_COUNT; i++)
        if (mask & UCC_BIT(i))
            json_array_append_new(names, json_string(tutti_coll_names[i]));
    return names;
}

static json_t *report_mem_types(uint64_t mask)
{
    json_t *names = json_array();

    for (ucc_memory_type_t type = UCC_MEMORY_TYPE_HOST; type < UCC_MEMORY_TYPE_LAST; type++)
        if (mask & UCC_BIT(type))
            json_array_append_new(names, json_string(tutti_memory_type_name(type)));
    return names;
}

static void report_fact(void *facts, const char *name, const char *value)
{
    json_array_append_new(
        facts, json_pack("{so so}", "name", report_text(name), "value", report_text(value)));
}

static const tutti_transport_t *report_transport(ucc_context_h context, const tutti_component_t *tl)
{
    for (unsigned i = 0; context && i < context->n_transports; i++)
        if (context->transports[i].component == tl)
            return &context->transports[i];
    return NULL;
}

static json_t *report_component(ucc_context_h context, const tutti_component_t *component)
{
    const tutti_transport_t *transport = report_transport(context, component);
    const char              *reason    = transport ? transport->reason : component->reason;
    json_t                  *facts     = json_array();
    uint64_t                 colls = 0, mem_types = 0;

    if (!reason && !context)
        reason = "it has not been tried, since there is no context";
    if (!reason && transport) {
        colls     = component->tl.send ? TUTTI_ALL_COLL_TYPES : component->tl.coll_types;
        mem_types = transport->attr.mem_types;
        if (component->tl.describe)
            component->tl.describe(transport->state, report_fact, facts);
    } else if (!reason) {
        mem_types = component->mc.mem_types;
        if (component->mc.describe)
            component->mc.describe(report_fact, facts);
    }
    return json_pack(
        "{ss so sb so sI so so so}", "kind", tutti_kind_name(component->kind), "name",
        report_text(component->name), "usable", !reason, "reason", report_text(reason), "score",
        (json_int_t)(component->kind == TUTTI_KIND_TL ? component->tl.score : 0), "collectives",
        report_colls(colls), "mem_types", report_mem_types(mem_types), "facts", facts);
}

static json_t *report_context(ucc_context_h context)
{
    ucc_context_attr_t attr = {.mask = UCC_CONTEXT_ATTR_FIELD_SUPPORTED_MEM_TYPES};

    if (!context || ucc_context_get_attr(context, &attr) != UCC_OK)
        return json_null();
    return json_pack("{sI so so}", "supported_mem_types", (json_int_t)attr.supported_mem_types,
                     "mem_types", report_mem_types(attr.supported_mem_types), "service",
                     report_text(context->service ? context->service->component->name : NULL));
}

static json_t *report_algorithms(void)
{
    json_t *all = json_object();

    for (unsigned coll = 0; coll < TUTTI_COLL_TYPE_COUNT; coll++) {
        json_t                  *list = json_array();
        const tutti_algorithm_t *algorithm;
        for (unsigned i = 0; (algorithm = tutti_algorithm_at((ucc_coll_type_t)UCC_BIT(coll), i));
             i++)
            json_array_append_new(list,
                                  json_pack("{ss ss sb}", "name", tutti_algorithm_name(algorithm),
                                            "help", tutti_algorithm_help(algorithm), "same_bits",
                                            tutti_algorithm_keeps_bits(algorithm)));
        json_object_set_new(all, tutti_coll_names[coll], list);
    }
    return all;
}

ucc_status_t tutti_describe(ucc_context_h context, char **json)
{
    size_t                   count;
    const tutti_component_t *components = tutti_components(&count);

    if (!json)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "tutti_describe: json is NULL");
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        if (context)
            tutti_context_lock(context);
        json_array_append_new(list, report_component(context, &components[i]));
        if (context)
            tutti_context_unlock(context);
    }
    return report_finish(
        json_pack("{ss ss so s{ss ss} so so so}", "version", PACKAGE_VERSION, "ucc_version",
                  UCC_VERSION_STRING, "directory", report_text(tutti_library_directory()), "build",
                  "compiler", __VERSION__, "with", TUTTI_BUILT_WITH, "components", list, "context",
                  report_context(context), "algorithms", report_algorithms()),
        json);
}

/* `rails` is 0 for a flat plan. */
static json_t *report_candidate(const tutti_problem_t *problem, tutti_estimate_t row,
                                uint32_t rails, bool chosen)
{
    const bool hierarchical = rails > 0;
    return json_pack(
        "{ss sI sb sI sb sI sf sb sb}", "algorithm", tutti_algorithm_name(row.choice.algorithm),
        "radix", (json_int_t)row.choice.radix, "hierarchical", hierarchical, "rails",
        (json_int_t)rails, "among_leaders",
        rails == 1 || (!rails && tutti_cost_in_stages(problem, row.choice)), "slice_bytes",
        (json_int_t)row.slice, "microseconds", (double)row.picoseconds / 1e6, "same_bits",
        hierarchical || tutti_cost_keeps_bits(problem, row.choice), "chosen", chosen);
}

/* The model's candidates, the algorithms that it rules out for their bits, and what TUNE forces. */
static json_t *report_candidates(const tutti_problem_t *problem, tutti_choice_t forced,
                                 bool hierarchy)
{
    tutti_estimate_t         flat[TUTTI_MAX_CANDIDATES];
    unsigned                 count = tutti_cost_candidates(problem, flat, TUTTI_MAX_CANDIDATES);
    const tutti_algorithm_t *algorithm;
    for (unsigned i = 0;
         (algorithm = tutti_algorithm_at(problem->type, i)) && count < TUTTI_MAX_CANDIDATES; i++)
        if (!tutti_algorithm_keeps_bits(algorithm))
            flat[count++] = tutti_cost_choose(problem, (tutti_choice_t){algorithm, 0});

    const tutti_estimate_t           best = tutti_cost_choose(problem, forced);
    const tutti_hierarchy_estimate_t leaders =
        hierarchy ? tutti_hierarchy_estimate(problem, problem->spread)
                  : (tutti_hierarchy_estimate_t){0};
    const bool leaders_win = leaders.wins && !forced.algorithm;
    json_t    *list        = json_array();
    bool       listed      = leaders_win;
    for (const tutti_estimate_t *row = flat; row < flat + count; row++) {
        const bool chosen = !listed && row->choice.algorithm == best.choice.algorithm &&
                            row->choice.radix == best.choice.radix;
        listed |= chosen;
        json_array_append_new(list, report_candidate(problem, *row, 0, chosen));
    }
    if (!listed)
        json_array_append_new(list, report_candidate(problem, best, 0, true));
    if (leaders.cut.slice)
        json_array_append_new(
            list, report_candidate(problem,
                                   (tutti_estimate_t){leaders.across.choice, leaders.cut.slice,
                                                      leaders.picoseconds},
                                   leaders.cut.rails, leaders_win));
    return list;
}

static json_t *report_link(tutti_fabric_t fabric)
{
    const tutti_link_t link = tutti_fabric_link(fabric);
    return json_pack("{ss sf sf sI}", "kind", tutti_fabric_name(fabric), "gbits",
                     tutti_link_gbits(&link), "latency_us", (double)link.latency / 1e6, "cards",
                     (json_int_t)MAX(fabric.cards, 1));
}

static json_t *report_explanation(ucc_context_h context, const tutti_problem_t *problem)
{
    tutti_choice_t           forced = {0};
    const tutti_transport_t *carrier =
        context ? tutti_select_carrier(context, problem, &forced) : NULL;
    return json_pack("{ss sI sI sI so so so}", "collective", tutti_coll_name(problem->type),
                     "bytes", (json_int_t)problem->bytes, "ranks", (json_int_t)problem->size,
                     "nodes", (json_int_t)problem->spread.machines, "link",
                     report_link(problem->fabric), "forced_in",
                     report_text(forced.algorithm ? carrier->component->name : NULL), "candidates",
                     report_candidates(problem, forced, !context || context->settings->hierarchy));
}

ucc_status_t tutti_explain(const char *collective, size_t bytes, uint32_t ranks, uint32_t machines,
                           char **json)
{
    return tutti_explain_in(NULL, collective, bytes, ranks, machines, json);
}

ucc_status_t tutti_explain_in(ucc_context_h context, const char *collective, size_t bytes,
                              uint32_t ranks, uint32_t machines, char **json)
{
    const uint64_t sizeless = TUTTI_COLLS_EMPTY | TUTTI_COLLS_PRIVATE_COUNTS;

    if (!collective || !json)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "tutti_explain: an argument is NULL");
    const int index = tutti_text_find(collective, tutti_coll_names);
    if (index < 0)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "'%.80s' is no collective", collective);
    if (ranks < 2 || ranks > REPORT_MAX_RANKS || bytes > REPORT_MAX_BYTES)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "the model takes 2 to %u ranks, and up to 1 TiB",
                          REPORT_MAX_RANKS);
    if (machines < 1 || machines > ranks)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%u ranks cannot fill %u machines", ranks,
                          machines);

    const uint32_t        most    = howmany(ranks, machines);
    const tutti_problem_t problem = {
        .type          = (ucc_coll_type_t)UCC_BIT(index),
        .size          = ranks,
        .bytes         = UCC_BIT(index) & sizeless ? 0 : bytes,
        .element_bytes = UCC_BIT(index) & TUTTI_COLLS_REDUCING ? sizeof(float) : 1,
        .net           = machines > 1 ? TUTTI_NET_BETWEEN_MACHINES : TUTTI_NET_SHARED_MEMORY,
        .lanes         = TUTTI_MAX_LANES,
        .sharing       = machines > 1 ? most : 0,
        .grouped       = UCC_BIT(index) & TUTTI_COLLS_REDUCING,
        .spread        = {machines, most, true, ranks / machines},
        .fabric        = context ? tutti_fabric_of_context(context) : (tutti_fabric_t){0}};
    return report_finish(report_explanation(context, &problem), json);
}
