/* ucc_info: what the library can do on this machine, how it is set, and what it would choose. */
#include "common/tool.h"
#include "show.h"

#include <ucc/api/tutti_ext.h>

#include <getopt.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define EXIT_USAGE 2

typedef struct info_options {
    bool                     version, build, scores, algorithms, json;
    ucc_config_print_flags_t print;
    const char              *explain;
    bool                     has_shape;
    size_t                   bytes;
    uint32_t                 ranks, nodes;
    const char              *gbits, *latency, *cards;
} info_options_t;

static const char info_usage[] =
    "Usage: ucc_info [-vbcafsA] [--json]\n"
    "  or:  ucc_info --explain COLLECTIVE [--size BYTES] [--ranks N] [--nodes N]\n"
    "                [--gbits N] [--latency TIME] [--cards N] [--json]\n"
    "Shows what Tutti can do on this machine, how it is set, and what it would choose.\n"
    "With no flag, it lists each component and what it can do here, or why it is not usable.\n"
    "\n"
    "Options:\n"
    "  -v         the versions of the API and of Tutti, and the library's directory\n"
    "  -b         the compiler, and the optional dependencies that the build found\n"
    "  -c         the settings in force, as a ucc.conf\n"
    "  -a         the same, and UCC's settings that have no effect here\n"
    "  -f         the same, with help for each setting\n"
    "  -s         the transports' default scores\n"
    "  -A         the algorithms that TUNE can name\n"
    "  --json     the components, version, build, scores and algorithms; with -c the settings too\n"
    "  --explain  the cost model's candidates for one call, and the winner under these settings\n"
    "  --size     of the call's larger buffer, such as 4K or 1M (1M)\n"
    "  --ranks    in the team (8)\n"
    "  --nodes    that the ranks are spread over (1)\n"
    "  --gbits    of an RDMA card between them, in place of this machine's network\n"
    "  --latency  between them, such as 2us\n"
    "  --cards    in each\n"
    "  -h, --help  this text\n";

static info_options_t info_parse(int argc, char **argv)
{
    static const struct option longs[] = {{"json", no_argument, NULL, 'J'},
                                          {"explain", required_argument, NULL, 'E'},
                                          {"size", required_argument, NULL, 'S'},
                                          {"ranks", required_argument, NULL, 'R'},
                                          {"nodes", required_argument, NULL, 'N'},
                                          {"version", no_argument, NULL, 'v'},
                                          {"gbits", required_argument, NULL, 'G'},
                                          {"latency", required_argument, NULL, 'L'},
                                          {"cards", required_argument, NULL, 'C'},
                                          {"help", no_argument, NULL, 'h'},
                                          {NULL, 0, NULL, 0}};
    info_options_t             options = {.bytes = 1 << 20, .ranks = 8, .nodes = 1};

    for (int flag; (flag = getopt_long(argc, argv, "vbcafsAh", longs, NULL)) != -1;) {
        options.has_shape |= strchr("SRNGLC", flag) != NULL;
        switch (flag) {
        case 'v':
            options.version = true;
            break;
        case 'b':
            options.build = true;
            break;
        case 'c':
            options.print |= UCC_CONFIG_PRINT_CONFIG;
            break;
        case 'a':
            options.print |= UCC_CONFIG_PRINT_CONFIG | UCC_CONFIG_PRINT_HIDDEN;
            break;
        case 'f':
            options.print |=
                UCC_CONFIG_PRINT_CONFIG | UCC_CONFIG_PRINT_HEADER | UCC_CONFIG_PRINT_DOC;
            break;
        case 's':
            options.scores = true;
            break;
        case 'A':
            options.algorithms = true;
            break;
        case 'J':
            options.json = true;
            break;
        case 'E':
            options.explain = optarg;
            break;
        case 'S':
            options.bytes = tool_parse_number("--size", optarg, 0, SIZE_MAX);
            break;
        case 'R':
            options.ranks = (uint32_t)tool_parse_number("--ranks", optarg, 0, UINT32_MAX);
            break;
        case 'N':
            options.nodes = (uint32_t)tool_parse_number("--nodes", optarg, 0, UINT32_MAX);
            break;
        case 'G':
            options.gbits = optarg;
            break;
        case 'L':
            options.latency = optarg;
            break;
        case 'C':
            options.cards = optarg;
            break;
        case 'h':
            fputs(info_usage, stdout);
            exit(EXIT_SUCCESS);
        default:
            fputs(info_usage, stderr);
            exit(EXIT_USAGE);
        }
    }
    if (optind < argc)
        tool_die("'%s' is no option; -h lists them", argv[optind]);
    if (options.has_shape && !options.explain)
        tool_die("--size, --ranks, --nodes, --gbits, --latency and --cards go with --explain");
    return options;
}

/* Where a call of the library fails, it has printed the cause. */
static void info_check(ucc_status_t status)
{
    if (status != UCC_OK)
        exit(EXIT_FAILURE);
}

static json_t *info_load(char *text)
{
    json_t *report = json_loads(text, 0, NULL);

    free(text);
    if (!report)
        tool_die("out of memory");
    return report;
}

static void info_print_json(const json_t *report)
{
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
    putchar('\n');
}

static void info_assume(ucc_context_config_h config, const char *setting, const char *value)
{
    if (value)
        info_check(ucc_context_config_modify(config, NULL, setting, value));
}

static void info_explain(const info_options_t *options)
{
    ucc_lib_config_h     lib_config;
    ucc_lib_h            lib;
    ucc_context_config_h config;
    ucc_context_h        context;
    char                *text;

    info_check(ucc_lib_config_read(NULL, NULL, &lib_config));
    info_check(ucc_init(&(ucc_lib_params_t){0}, lib_config, &lib));
    info_check(ucc_context_config_read(lib, NULL, &config));
    info_assume(config, "LINK_GBITS", options->gbits);
    info_assume(config, "LINK_LATENCY", options->latency);
    info_assume(config, "LINK_CARDS", options->cards);
    info_check(ucc_context_create(lib, &(ucc_context_params_t){0}, config, &context));
    const ucc_status_t status = tutti_explain_in(context, options->explain, options->bytes,
                                                 options->ranks, options->nodes, &text);
    ucc_context_destroy(context);
    ucc_context_config_release(config);
    ucc_lib_config_release(lib_config);
    ucc_finalize(lib);
    info_check(status);
    json_t *explanation = info_load(text);
    (options->json ? info_print_json : show_explanation)(explanation);
    json_decref(explanation);
}

static json_t *info_settings(ucc_lib_config_h lib_config, ucc_context_config_h config)
{
    json_t *settings = json_object();
    char   *text;
    size_t  bytes;
    FILE   *stream = open_memstream(&text, &bytes);

    if (!stream)
        tool_die("out of memory");
    ucc_lib_config_print(lib_config, stream, NULL, UCC_CONFIG_PRINT_CONFIG);
    ucc_context_config_print(config, stream, NULL, UCC_CONFIG_PRINT_CONFIG);
    fclose(stream);
    for (char *rest = text, *value; (value = strsep(&rest, "\n")) && *value;) {
        const char *name = strsep(&value, "=");
        json_object_set_new(settings, name, json_string(value));
    }
    free(text);
    return settings;
}

/* Shows as much as it can, even where the library or the context does not open. */
static bool info_describe(const info_options_t *options)
{
    const bool capabilities =
        options->json || !(options->version || options->build || options->print ||
                           options->scores || options->algorithms);
    ucc_lib_config_h     lib_config;
    ucc_lib_h            lib     = NULL;
    ucc_context_config_h config  = NULL;
    ucc_context_h        context = NULL;
    char                *text;

    info_check(ucc_lib_config_read(NULL, NULL, &lib_config));
    bool opened = !(capabilities || options->print) ||
                  (ucc_init(&(ucc_lib_params_t){0}, lib_config, &lib) == UCC_OK &&
                   ucc_context_config_read(lib, NULL, &config) == UCC_OK);
    if (opened && capabilities) {
        /* This starts the GPU driver, so that the context is what a GPU program would get. */
        info_check(tutti_describe(NULL, &text));
        free(text);
        opened = ucc_context_create(lib, &(ucc_context_params_t){0}, config, &context) == UCC_OK;
    }
    info_check(tutti_describe(context, &text));
    json_t *report = info_load(text);

    if (options->json) {
        if (options->print)
            json_object_set_new(report, "settings", info_settings(lib_config, config));
        info_print_json(report);
    } else if (capabilities) {
        show_capabilities(report);
    } else {
        if (options->version)
            show_version(report);
        if (options->build)
            show_build(report);
        ucc_lib_config_print(lib_config, stdout, "The library", options->print);
        ucc_context_config_print(config, stdout, "Contexts", options->print);
        if (options->scores)
            show_scores(report);
        if (options->algorithms)
            show_algorithms(report);
    }
    json_decref(report);
    ucc_context_config_release(config);
    ucc_lib_config_release(lib_config);
    if (lib)
        ucc_finalize(lib);
    return opened;
}

int main(int argc, char **argv)
{
    const info_options_t options = info_parse(argc, argv);

    if (options.explain)
        info_explain(&options);
    else if (!info_describe(&options))
        return EXIT_FAILURE;
    if (fflush(stdout) != 0 || ferror(stdout))
        tool_die("cannot write the output");
    return EXIT_SUCCESS;
}
