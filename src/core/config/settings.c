/* The core's settings, and the reading and printing of any table. */
#include "core/config/settings.h"

#include "utils/text.h"

#include <string.h>

#define CORE(field) offsetof(tutti_core_settings_t, field)

static const char *const settings_levels[] = {"fatal", "error", "warn", "diag", "info",
                                              "debug", "trace", "req",  "data", "async",
                                              "func",  "poll",  NULL};

const tutti_setting_t tutti_lib_settings[] = {
    {"LOG_LEVEL", "warn", "The least important lines that are printed.", TUTTI_SETTING_CHOICE,
     CORE(log_level), settings_levels},
    {"LOG_FILE", "stderr",
     "Where lines go: stderr, stdout or a file. In a path, %h is the host and %p the process.",
     TUTTI_SETTING_STRING, CORE(log_file), NULL},
    {"CONFIG_FILE", "auto",
     "The file of settings. auto is ~/ucc.conf, or else share/ucc.conf of the installed tree.\n"
     "An empty value reads none.",
     TUTTI_SETTING_STRING, CORE(config_file), NULL},
    {"COMPONENT_PATH", "",
     "Directories, joined by ':', that are searched for plugins before lib/ucc.",
     TUTTI_SETTING_STRING, CORE(component_path), NULL},
    {"CLS", "basic,hier", "Without hier, no collective is split into levels by machine.",
     TUTTI_SETTING_STRING, CORE(cls), NULL},
    {NULL}};

const tutti_setting_t tutti_context_settings[] = {
    {"TLS", "all", "The transports that may run: all, a list such as shm,ucp, or ^ and a list.",
     TUTTI_SETTING_STRING, CORE(tls), NULL},
    {"TUNE", "", "The TUNE of each transport that has none of its own.", TUTTI_SETTING_STRING,
     CORE(tune), NULL},
    {"NET_DEVICES", "all", "The NET_DEVICES of each transport that has none of its own.",
     TUTTI_SETTING_STRING, CORE(net_devices), NULL},
    {"COLL_TRACE", "warn", "From info on, each collective prints a line.", TUTTI_SETTING_CHOICE,
     CORE(trace_level), settings_levels},
    {"TRACE_FILE", "", "Where to write a timeline of this rank's collectives.",
     TUTTI_SETTING_STRING, CORE(trace_file), NULL},
    {"SUMMARY", "n",
     "Whether a context prints at its end what each transport served and what was refused.",
     TUTTI_SETTING_BOOL, CORE(summary), NULL},
    {"SETUP_TIMEOUT", "10m", "How long creation waits for the caller's out-of-band allgather.",
     TUTTI_SETTING_SECONDS, CORE(setup_timeout), NULL},
    {"LINK_TIMEOUT", "60s",
     "How long a call or a creation waits for a silent machine before it fails. At least 2s.",
     TUTTI_SETTING_SECONDS, CORE(link_timeout), NULL},
    {"LINK_GBITS", "0",
     "For the cost model: the machines have RDMA cards of this many Gbit/s. 0 asks the transport.",
     TUTTI_SETTING_UINT, CORE(link_gbits), NULL},
    {"LINK_LATENCY", "0", "For the cost model: the latency between machines. 0 asks the transport.",
     TUTTI_SETTING_SECONDS, CORE(link_latency), NULL},
    {"LINK_CARDS", "0",
     "For the cost model: each machine has this many cards. 0 asks the transport.",
     TUTTI_SETTING_UINT, CORE(link_cards), NULL},
    {"LATE_WARNING", "60s", "How long a collective waits before it says for whom.",
     TUTTI_SETTING_SECONDS, CORE(late_after), NULL},
    {"ESTIMATED_NUM_EPS", "0", "A hint: how many peers the context will have.", TUTTI_SETTING_UINT,
     CORE(estimated_eps), NULL},
    {"ESTIMATED_NUM_PPN", "0", "A hint: how many of them share this machine.", TUTTI_SETTING_UINT,
     CORE(estimated_ppn), NULL},
    {"NODE_LOCAL_ID", "0", "A hint: this process's place among those on its machine.",
     TUTTI_SETTING_UINT, CORE(node_local_id), NULL},
    {NULL}};

const tutti_setting_t tutti_tl_settings[] = {
    {"TUNE", "",
     "Scores and algorithms, as tokens joined by '#', each of the form\n"
     "collectives:sizes:memory types:[team sizes]:score:@algorithm",
     TUTTI_SETTING_STRING, 0, NULL},
    {NULL}};

void tutti_setting_name(const tutti_component_t *owner, const char *setting,
                        char name[TUTTI_NAME_BYTES])
{
    if (owner)
        snprintf(name, TUTTI_NAME_BYTES, "%s_%s_%s", tutti_kind_name(owner->kind), owner->name,
                 setting);
    else
        snprintf(name, TUTTI_NAME_BYTES, "%s", setting);
    tutti_text_upper(name);
}

const tutti_variable_t *tutti_setting_variable(const tutti_variables_t *variables,
                                               const tutti_component_t *owner, const char *setting)
{
    const bool inherits = strcmp(setting, "TUNE") == 0 || strcmp(setting, "NET_DEVICES") == 0;
    char       name[TUTTI_NAME_BYTES];

    /* In UCC the list of transports belongs to a layer, and UCC_TLS is only its default. */
    if (!owner && strcmp(setting, "TLS") == 0)
        return tutti_variables_find(variables, "CL_BASIC_TLS", setting);
    tutti_setting_name(owner, setting, name);
    return tutti_variables_find(variables, name, inherits ? setting : NULL);
}

static void setting_syntax(const tutti_setting_t *setting, char *text, size_t bytes)
{
    static const char *const kinds[] = {
        [TUTTI_SETTING_BOOL]    = "y or n",
        [TUTTI_SETTING_UINT]    = "a whole number below 2^32",
        [TUTTI_SETTING_BYTES]   = "a size such as 512, 4K, 1.5MB or inf",
        [TUTTI_SETTING_SECONDS] = "a time such as 50us, 20ms, 1.5s, 2m or inf",
        [TUTTI_SETTING_STRING]  = "text",
        [TUTTI_SETTING_CHOICE]  = "one of"};
    size_t used = (size_t)snprintf(text, bytes, "%s", kinds[setting->kind]);

    if (setting->kind == TUTTI_SETTING_CHOICE)
        for (size_t i = 0; setting->choices[i] && used < bytes; i++)
            used += (size_t)snprintf(text + used, bytes - used, "%s %s", i ? "," : "",
                                     setting->choices[i]);
}

static bool setting_parse(const tutti_setting_t *setting, const char *text, void *field)
{
    static const char *const no_yes[] = {"n",   "y",  "no",    "yes",  "0", "1",
                                         "off", "on", "false", "true", NULL};
    int                      index;

    switch (setting->kind) {
    case TUTTI_SETTING_BOOL:
        index          = tutti_text_find(text, no_yes);
        *(bool *)field = index % 2 == 1;
        return index >= 0;
    case TUTTI_SETTING_UINT:
        return tutti_text_to_uint(text, field);
    case TUTTI_SETTING_BYTES:
        return tutti_text_to_bytes(text, field);
    case TUTTI_SETTING_SECONDS:
        return tutti_text_to_seconds(text, field);
    case TUTTI_SETTING_STRING:
        *(const char **)field = text;
        return true;
    case TUTTI_SETTING_CHOICE:
        index         = tutti_text_find(text, setting->choices);
        *(int *)field = index;
        return index >= 0;
    }
    return false;
}

ucc_status_t tutti_settings_fill(const tutti_variables_t *variables, const tutti_component_t *owner,
                                 const tutti_setting_t *table, void *values)
{
    for (const tutti_setting_t *setting = table; setting && setting->name; setting++) {
        const tutti_variable_t *variable = tutti_setting_variable(variables, owner, setting->name);
        const char             *text     = variable ? variable->value : setting->preset;
        void                   *field    = (char *)values + setting->offset;
        char                    syntax[256];

        if (setting_parse(setting, text, field))
            continue;
        if ((!*text || tutti_text_same(text, "auto")) &&
            setting_parse(setting, setting->preset, field))
            continue;
        setting_syntax(setting, syntax, sizeof(syntax));
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: '%.80s' is not %s",
                          variable ? variable->origin : setting->name, text, syntax);
    }
    return UCC_OK;
}

static void setting_print_help(const tutti_setting_t *setting, FILE *stream)
{
    char syntax[256];

    fputc('\n', stream);
    for (const char *line = setting->help; line && *line;) {
        const int length = (int)strcspn(line, "\n");
        fprintf(stream, "# %.*s\n", length, line);
        line += length + (line[length] == '\n');
    }
    setting_syntax(setting, syntax, sizeof(syntax));
    fprintf(stream, "# Takes %s. Preset: '%s'\n", syntax, setting->preset);
}

void tutti_settings_print(const tutti_variables_t *variables, const tutti_component_t *owner,
                          const tutti_setting_t *table, FILE *stream,
                          ucc_config_print_flags_t flags)
{
    for (const tutti_setting_t *setting = table; setting && setting->name; setting++) {
        const tutti_variable_t *variable = tutti_setting_variable(variables, owner, setting->name);
        const char             *value    = variable ? variable->value : setting->preset;
        /* So that it reads back as a ucc.conf. */
        const char *quote = strstr(value, " #") || strstr(value, " ;") ? "\"" : "";
        char        name[TUTTI_NAME_BYTES];

        if (flags & UCC_CONFIG_PRINT_DOC)
            setting_print_help(setting, stream);
        tutti_setting_name(owner, setting->name, name);
        fprintf(stream, "%s%s=%s%s%s\n", variables->prefix, name, quote, value, quote);
    }
}
