/* Lays the library's reports out for people. */
#include "show.h"

#include <ucc/api/ucc.h>

#include <stdbool.h>
#include <string.h>

#define SHOW_COLUMNS     100
#define SHOW_COLLECTIVES 16

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static long long number_of(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static bool is_set(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static int show_label(const char *label)
{
    return printf("  %-22s", label);
}

static void show_list(const char *label, const json_t *names)
{
    const int indent = show_label(label);
    int       column = indent;

    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (column + (int)strlen(name) >= SHOW_COLUMNS)
            column = printf("\n%*s", indent, "") - 1;
        column += printf(" %s", name);
    }
    putchar('\n');
}

static void show_fact(const char *label, const char *value)
{
    show_label(label);
    printf(" %s\n", value);
}

/* Scripts look for the first line, which is as UCC's. */
void show_version(const json_t *report)
{
    printf("# UCC version=%s revision %s\n", text_of(report, "ucc_version"), UCC_GIT_REVISION);
    printf("# Tutti %s in %s\n", text_of(report, "version"), text_of(report, "directory"));
}

void show_build(const json_t *report)
{
    const json_t *build = json_object_get(report, "build");

    printf("Compiler:   %s\nBuilt with: %s\n", text_of(build, "compiler"), text_of(build, "with"));
}

static void show_component(const json_t *component)
{
    const json_t *colls = json_object_get(component, "collectives");
    const json_t *facts = json_object_get(component, "facts");

    printf("\n%s/%s: ", text_of(component, "kind"), text_of(component, "name"));
    if (!is_set(component, "usable")) {
        printf("not usable: %s\n", text_of(component, "reason"));
        return;
    }
    puts("usable");
    if (json_array_size(colls) == SHOW_COLLECTIVES)
        show_fact("collectives", "all 16");
    else if (json_array_size(colls))
        show_list("collectives", colls);
    show_list("memory types", json_object_get(component, "mem_types"));
    for (size_t i = 0; i < json_array_size(facts); i++)
        show_fact(text_of(json_array_get(facts, i), "name"),
                  text_of(json_array_get(facts, i), "value"));
}

void show_capabilities(const json_t *report)
{
    const json_t *components = json_object_get(report, "components");
    const json_t *context    = json_object_get(report, "context");

    printf("Tutti %s, with the API of UCC %s, in %s\n", text_of(report, "version"),
           text_of(report, "ucc_version"), text_of(report, "directory"));
    for (size_t i = 0; i < json_array_size(components); i++)
        show_component(json_array_get(components, i));
    if (json_is_null(context))
        return;
    puts("\ncontext:");
    show_label("service team");
    printf(" %s%s\n", *text_of(context, "service") ? "tl/" : "none", text_of(context, "service"));
    show_list("memory types", json_object_get(context, "mem_types"));
    show_label("supported_mem_types");
    printf(" %#llx\n", number_of(context, "supported_mem_types"));
}

void show_scores(const json_t *report)
{
    const json_t *components = json_object_get(report, "components");

    fputs("Default TLs scores:", stdout);
    for (size_t i = 0; i < json_array_size(components); i++) {
        const json_t *component = json_array_get(components, i);
        if (number_of(component, "score"))
            printf(" %s=%lld", text_of(component, "name"), number_of(component, "score"));
    }
    putchar('\n');
}

void show_algorithms(json_t *report)
{
    const char *collective;
    json_t     *list;

    puts("Algorithms of every TL that carries messages, by number and name for TUNE's @:");
    json_object_foreach(json_object_get(report, "algorithms"), collective, list)
    {
        printf("  %s\n", collective);
        for (size_t i = 0; i < json_array_size(list); i++)
            printf("    %zu : %18s : %s%s\n", i, text_of(json_array_get(list, i), "name"),
                   text_of(json_array_get(list, i), "help"),
                   is_set(json_array_get(list, i), "same_bits") ? "" : " (other bits)");
    }
}

static double time_of(const json_t *candidate)
{
    return json_real_value(json_object_get(candidate, "microseconds"));
}

static int compare_times(const void *left, const void *right)
{
    const json_t *a = *(const json_t *const *)left, *b = *(const json_t *const *)right;

    if (time_of(a) == time_of(b))
        return is_set(b, "chosen") - is_set(a, "chosen");
    return time_of(a) < time_of(b) ? -1 : 1;
}

void show_explanation(const json_t *explanation)
{
    const json_t *candidates = json_object_get(explanation, "candidates");
    const size_t  count      = json_array_size(candidates);
    const void   *rows[count + 1];

    for (size_t i = 0; i < count; i++)
        rows[i] = json_array_get(candidates, i);
    qsort(rows, count, sizeof(*rows), compare_times);

    bool            same_bits = true;
    const long long nodes     = number_of(explanation, "nodes");
    printf("%s of %lld bytes, %lld ranks on %lld machine%s\n\n", text_of(explanation, "collective"),
           number_of(explanation, "bytes"), number_of(explanation, "ranks"), nodes,
           nodes == 1 ? "" : "s");
    const json_t *link = json_object_get(explanation, "link");
    if (nodes > 1)
        printf("Between machines: %s, %lld x %.4g Gbit/s, %.3g us\n\n", text_of(link, "kind"),
               number_of(link, "cards"), json_real_value(json_object_get(link, "gbits")),
               json_real_value(json_object_get(link, "latency_us")));
    printf("%-44s %12s %14s\n", "algorithm", "slice, bytes", "predicted, us");
    for (size_t i = 0; i < count; i++) {
        const long long rails = number_of(rows[i], "rails");
        int             width = rails > 1 ? printf("hierarchy, %lld rails run ", rails) : 0;
        width += printf("%s%s",
                        rails == 1                         ? "hierarchy, leaders run "
                        : is_set(rows[i], "among_leaders") ? "one plan, leaders run "
                                                           : "",
                        text_of(rows[i], "algorithm"));
        if (number_of(rows[i], "radix"))
            width += printf("/%lld", number_of(rows[i], "radix"));
        printf("%*lld %14.2f%s%s\n", 57 - width, number_of(rows[i], "slice_bytes"),
               time_of(rows[i]), is_set(rows[i], "same_bits") ? "" : "  other bits",
               is_set(rows[i], "chosen") ? "  <- chosen" : "");
        same_bits &= is_set(rows[i], "same_bits") || !is_set(rows[i], "chosen");
    }
    if (json_is_string(json_object_get(explanation, "forced_in")))
        printf("\nThe TUNE setting of tl/%s forces this choice.%s\n",
               text_of(explanation, "forced_in"),
               same_bits ? ""
                         : " It does not keep the team's grouping, so a\nfloating-point result's "
                           "bits will depend on the call's size.");
    if (nodes == 1)
        puts(
            "\nOn one machine these plans run only where tl/shm's direct paths pass a call on, or\n"
            "where TUNE names one.");
}
