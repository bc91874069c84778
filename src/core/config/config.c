/* The configs of the library and of a context: read, modify, print and release. */
#include "core/config/config.h"
#include "core/hooks.h"

#include "core/config/client.h"
#include "core/config/spelling.h"
#include "utils/log.h"
#include "utils/text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CONFIG_LIST_BYTES 1024

static ucc_status_t config_no_memory(void)
{
    return tutti_fail(UCC_ERR_NO_MEMORY, "no memory for the settings");
}

static size_t config_index(const tutti_component_t *component)
{
    size_t count;

    return (size_t)(component - tutti_components(&count));
}

/* ---- From variables to settings ---- */

/* Copies a core setting that is a list, for tutti_text_next to cut up. */
static ucc_status_t config_list(const tutti_config_t *config, const char *setting,
                                const char *value, char list[CONFIG_LIST_BYTES],
                                const char **origin)
{
    const tutti_variable_t *variable = tutti_setting_variable(&config->variables, NULL, setting);

    *origin = variable ? variable->origin : setting;
    if (snprintf(list, CONFIG_LIST_BYTES, "%s", *value ? value : "all") >= CONFIG_LIST_BYTES)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the list is longer than %d bytes", *origin,
                          CONFIG_LIST_BYTES - 1);
    return UCC_OK;
}

static ucc_status_t config_read_cls(tutti_config_t *config)
{
    static const char *const flat[]  = {"basic", "doca_urom", NULL};
    static const char *const split[] = {"hier", "all", NULL};
    char                     list[CONFIG_LIST_BYTES];
    const char              *origin;

    const ucc_status_t status = config_list(config, "CLS", config->core.cls, list, &origin);
    if (status != UCC_OK)
        return status;
    for (char *rest = list, *name; (name = tutti_text_next(&rest, ", "));) {
        if (tutti_text_find(name, split) >= 0)
            config->core.hierarchy = true;
        else if (tutti_text_find(name, flat) < 0)
            return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: '%.80s' is not one of basic, hier, all",
                              origin, name);
    }
    return UCC_OK;
}

/* A '^' turns the rest of the list into exceptions. Teams of one work unless their TL is one. A
 * TL that runs on request cannot make a team alone, so naming it rules out no other. */
static ucc_status_t config_read_tls(tutti_config_t *config)
{
    char        list[CONFIG_LIST_BYTES];
    const char *origin;
    size_t      count;
    uint64_t    wanted = 0, banned = 0, requested = 0;
    bool        banning = false, narrowed = false;

    const tutti_component_t *components = tutti_components(&count);
    const ucc_status_t       status = config_list(config, "TLS", config->core.tls, list, &origin);
    if (status != UCC_OK)
        return status;
    for (char *rest = list, *name; (name = tutti_text_next(&rest, ", "));) {
        banning |= *name == '^';
        name += *name == '^';
        name += strncasecmp(name, "tl/", 3) == 0 ? 3 : 0;
        narrowed |= !banning;

        const tutti_component_t *tl     = tutti_component_find(TUTTI_KIND_TL, name);
        uint64_t                *chosen = banning ? &banned : &wanted;
        if (tutti_text_same(name, "all"))
            *chosen = UINT64_MAX;
        else if (tl && tl->tl.on_request && !banning)
            requested |= UCC_BIT(config_index(tl));
        else if (tl)
            *chosen |= UCC_BIT(config_index(tl));
        else if (*name && !tutti_spelling_knows(TUTTI_KIND_TL, name))
            tutti_warn_once("%s: '%.80s' is no transport; ucc_info lists them", origin, name);
    }
    if (narrowed && !wanted && !requested)
        tutti_warn_once("%s names no transport that is installed, so all may run", origin);

    for (size_t i = 0; i < count && components[i].kind == TUTTI_KIND_TL; i++) {
        config->parts[i].requested = requested & UCC_BIT(i);
        config->parts[i].allowed =
            !(banned & UCC_BIT(i)) && (!wanted || ((wanted | requested) & UCC_BIT(i)) ||
                                       components[i].tl.reach == TUTTI_REACH_SELF);
    }
    return UCC_OK;
}

static ucc_status_t config_read_part(tutti_config_t *config, const tutti_component_t *owner)
{
    tutti_config_part_t *part = &config->parts[config_index(owner)];

    if (!(part->settings = calloc(1, owner->head.settings_bytes + 1)))
        return config_no_memory();
    ucc_status_t status =
        tutti_settings_fill(&config->variables, owner, owner->head.settings, part->settings);
    const tutti_variable_t *tune = tutti_setting_variable(&config->variables, owner, "TUNE");
    if (status != UCC_OK || owner->kind != TUTTI_KIND_TL || !tune)
        return status;
    status = tutti_tune_parse(tune->origin, tune->value, owner->tl.send != NULL, &part->tune);
    if (status == UCC_OK && tune != tutti_setting_variable(&config->variables, NULL, "TUNE")) {
        for (size_t i = 0; i < part->tune.count; i++)
            part->requested |= part->tune.rules[i].has_score && part->tune.rules[i].score;
    }
    return status;
}

static bool config_covers(const tutti_config_t *config, const tutti_component_t *component)
{
    return component->kind == config->kind && tutti_component_loaded(component);
}

static ucc_status_t config_parse(tutti_config_t *config)
{
    tutti_core_settings_t   *core = &config->core;
    ucc_status_t             status;
    size_t                   count;
    const tutti_component_t *components = tutti_components(&count);

    if (!(config->parts = calloc(count + 1, sizeof(*config->parts))))
        return config_no_memory();
    if ((status = tutti_settings_fill(&config->variables, NULL, tutti_lib_settings, core)) !=
            UCC_OK ||
        (status = tutti_settings_fill(&config->variables, NULL, tutti_context_settings, core)) !=
            UCC_OK ||
        (status = config_read_cls(config)) != UCC_OK ||
        (status = config_read_tls(config)) != UCC_OK)
        return status;
    core->coll_trace = core->trace_level >= TUTTI_LEVEL_INFO;

    for (size_t i = 0; i < count && status == UCC_OK; i++)
        if (config_covers(config, &components[i]))
            status = config_read_part(config, &components[i]);
    return status;
}

static void config_free(tutti_config_t *config)
{
    size_t count;

    tutti_components(&count);
    for (size_t i = 0; config->parts && i < count; i++) {
        free(config->parts[i].settings);
        tutti_tune_free(&config->parts[i].tune);
    }
    free(config->parts);
    tutti_variables_free(&config->variables);
}

ucc_status_t tutti_config_init(tutti_config_t *config, tutti_kind_t kind,
                               const tutti_variables_t *variables)
{
    *config             = (tutti_config_t){.kind = kind};
    ucc_status_t status = tutti_variables_copy(variables, &config->variables);
    if (status == UCC_OK && (status = config_parse(config)) != UCC_OK)
        config_free(config);
    return status;
}

ucc_status_t tutti_config_apply_log(const tutti_core_settings_t *core)
{
    static const int levels[] = {
        [TUTTI_LEVEL_FATAL] = TUTTI_LOG_OFF, [TUTTI_LEVEL_ERROR] = TUTTI_LOG_ERROR,
        [TUTTI_LEVEL_WARN] = TUTTI_LOG_WARN, [TUTTI_LEVEL_DIAG] = TUTTI_LOG_WARN,
        [TUTTI_LEVEL_INFO] = TUTTI_LOG_INFO, [TUTTI_LEVEL_DEBUG] = TUTTI_LOG_DEBUG};

    return tutti_log_configure(core->log_level < TUTTI_LEVEL_TRACE ? levels[core->log_level]
                                                                   : TUTTI_LOG_TRACE,
                               core->log_file);
}

/* ---- What both kinds of config share ---- */

/* `name` is as in tutti_variable_t. A value that is refused leaves the config as it was. */
static ucc_status_t config_modify(tutti_config_t *config, const char *name, const char *value)
{
    char              nearest[TUTTI_NAME_BYTES];
    tutti_variables_t variables;
    tutti_config_t    changed;

    if (tutti_spelling_check(name, nearest) == TUTTI_NAME_UNKNOWN)
        return tutti_fail(UCC_ERR_NOT_FOUND, "%s is not a setting; the nearest is %s", name,
                          nearest);
    ucc_status_t status = tutti_variables_copy(&config->variables, &variables);
    if (status == UCC_OK && (status = tutti_variables_set(&variables, name, value)) == UCC_OK &&
        (status = tutti_config_init(&changed, config->kind, &variables)) == UCC_OK) {
        config_free(config);
        *config = changed;
    }
    tutti_variables_free(&variables);
    return status;
}

static void config_print_title(FILE *stream, const char *title, ucc_config_print_flags_t flags)
{
    if ((flags & UCC_CONFIG_PRINT_HEADER) && title)
        fprintf(stream, "\n#\n# %.*s\n#\n", (int)strcspn(title, "\r\n"), title);
}

static void config_print(const tutti_config_t *config, FILE *stream, const char *title,
                         ucc_config_print_flags_t flags)
{
    const bool               of_lib = config->kind == TUTTI_KIND_MC;
    size_t                   count;
    const tutti_component_t *components = tutti_components(&count);

    config_print_title(stream, title, flags);
    if (!(flags & UCC_CONFIG_PRINT_CONFIG))
        return;
    tutti_settings_print(&config->variables, NULL,
                         of_lib ? tutti_lib_settings : tutti_context_settings, stream, flags);
    for (const tutti_component_t *owner = components; owner < components + count; owner++) {
        char name[TUTTI_NAME_BYTES];
        if (!config_covers(config, owner) || (of_lib && !owner->head.settings))
            continue;
        snprintf(name, sizeof(name), "%s/%s", tutti_kind_name(owner->kind), owner->name);
        config_print_title(stream, name, flags);
        tutti_settings_print(&config->variables, owner, owner->head.settings, stream, flags);
        if (!of_lib)
            tutti_settings_print(&config->variables, owner, tutti_tl_settings, stream, flags);
    }
    if (!of_lib && (flags & UCC_CONFIG_PRINT_HIDDEN))
        tutti_spelling_print_ignored(stream);
}

/* ---- The library's config ---- */

static ucc_status_t config_read_ucc_conf(tutti_variables_t *variables)
{
    const tutti_variable_t *named = tutti_variables_find(variables, "CONFIG_FILE", NULL);
    const char             *home  = getenv("HOME");
    char                    path[PATH_MAX];

    if (named && !tutti_text_same(named->value, "auto")) {
        if (!*named->value)
            return UCC_OK;
        if (access(named->value, R_OK) == 0)
            return tutti_variables_read_file(variables, named->value);
        /* As in UCC this is no error: a job may start on machines that lack the file. */
        tutti_warn_once("%s: cannot read %.300s: %m", named->origin, named->value);
        return UCC_OK;
    }
    snprintf(path, sizeof(path), "%s/ucc.conf", home ? home : "");
    if (!home || access(path, F_OK) != 0)
        snprintf(path, sizeof(path), "%s/%s/ucc.conf", tutti_library_directory(),
                 TUTTI_LIB_TO_DATA);
    return access(path, F_OK) == 0 ? tutti_variables_read_file(variables, path) : UCC_OK;
}

/* The log and the search for plugins come first, since the other settings need both. */
static ucc_status_t config_start(const tutti_variables_t *variables, bool load)
{
    tutti_core_settings_t core;
    ucc_status_t          status = tutti_settings_fill(variables, NULL, tutti_lib_settings, &core);

    if (status == UCC_OK)
        status = tutti_config_apply_log(&core);
    return status == UCC_OK && load ? tutti_components_load(core.component_path) : status;
}

ucc_status_t ucc_lib_config_read(const char *env_prefix, const char *filename,
                                 ucc_lib_config_h *config)
{
    tutti_variables_t variables;
    ucc_status_t      status;

    if (!config)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_lib_config_read: config is NULL");
    const bool open_mpi = tutti_open_mpi_detect(env_prefix, __builtin_return_address(0));
    if (!(*config = malloc(sizeof(**config))))
        return tutti_open_mpi_guard(&(tutti_variables_t){.open_mpi = open_mpi}, config_no_memory());
    status             = tutti_variables_init(&variables, env_prefix);
    variables.open_mpi = open_mpi;
    if (status != UCC_OK || (status = tutti_variables_read_environment(&variables)) != UCC_OK ||
        (status = config_start(&variables, false)) != UCC_OK ||
        (status = config_read_ucc_conf(&variables)) != UCC_OK ||
        (filename && (status = tutti_variables_read_file(&variables, filename)) != UCC_OK) ||
        (status = config_start(&variables, true)) != UCC_OK ||
        (status = tutti_config_init(&(*config)->config, TUTTI_KIND_MC, &variables)) != UCC_OK) {
        free(*config);
        *config = NULL;
    } else {
        tutti_spelling_warn(&variables);
    }
    tutti_open_mpi_guard(&variables, status);
    tutti_variables_free(&variables);
    return status;
}

ucc_status_t ucc_lib_config_modify(ucc_lib_config_h config, const char *name, const char *value)
{
    char full[TUTTI_NAME_BYTES];

    if (!config || !name || !value)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_lib_config_modify: an argument is NULL");
    tutti_setting_name(NULL, name, full);
    return config_modify(&config->config, full, value);
}

void ucc_lib_config_print(ucc_lib_config_h config, FILE *stream, const char *title,
                          ucc_config_print_flags_t flags)
{
    if (config && stream)
        config_print(&config->config, stream, title, flags);
}

void ucc_lib_config_release(ucc_lib_config_h config)
{
    if (config)
        config_free(&config->config);
    free(config);
}

/* ---- A context's config ---- */

static ucc_status_t config_new(const tutti_variables_t *variables, ucc_context_config_h *config)
{
    if (!(*config = malloc(sizeof(**config))))
        return config_no_memory();
    const ucc_status_t status = tutti_config_init(&(*config)->config, TUTTI_KIND_TL, variables);
    if (status != UCC_OK) {
        free(*config);
        *config = NULL;
    }
    return status;
}

ucc_status_t ucc_context_config_read(ucc_lib_h lib, const char *filename,
                                     ucc_context_config_h *config)
{
    tutti_variables_t variables;
    ucc_status_t      status;

    if (!config || !tutti_lib_is_open(lib))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_context_config_read: %s",
                          config ? "the library is not open" : "config is NULL");
    *config = NULL;
    if ((status = tutti_variables_copy(&lib->variables, &variables)) == UCC_OK &&
        (status = tutti_variables_read_environment(&variables)) == UCC_OK &&
        (!filename || (status = tutti_variables_read_file(&variables, filename)) == UCC_OK) &&
        (status = config_new(&variables, config)) == UCC_OK)
        tutti_spelling_warn(&variables);
    tutti_variables_free(&variables);
    return tutti_open_mpi_guard(&lib->variables, status);
}

/* `component` is "tl/NAME", or in UCC's terms "cl/NAME" or "all" of those. */
static ucc_status_t config_modify_in(tutti_config_t *config, const char *component,
                                     const char *name, const char *value)
{
    char full[TUTTI_NAME_BYTES];

    if (strncasecmp(component, "tl/", 3) == 0) {
        const tutti_component_t *tl = tutti_component_find(TUTTI_KIND_TL, component + 3);
        if (!tl || !tutti_component_loaded(tl)) {
            /* Callers try this for TLs that they can do without. */
            tutti_log(TUTTI_LOG_INFO, "cannot set %s of %s, which is not loaded", name, component);
            return UCC_ERR_NOT_FOUND;
        }
        tutti_setting_name(tl, name, full);
    } else if (strncasecmp(component, "cl/", 3) == 0 || tutti_text_same(component, "all")) {
        snprintf(full, sizeof(full), "CL_%s_%s", component[3] ? component + 3 : "BASIC", name);
        tutti_text_upper(full);
    } else {
        return tutti_fail(UCC_ERR_INVALID_PARAM, "'%.80s' is no component such as tl/ucp",
                          component);
    }
    return config_modify(config, full, value);
}

ucc_status_t ucc_context_config_modify(ucc_context_config_h config, const char *component,
                                       const char *name, const char *value)
{
    char         list[CONFIG_LIST_BYTES];
    ucc_status_t status = UCC_OK;

    if (!config || !name || !value)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_context_config_modify: an argument is NULL");
    if (!component || !*component) {
        tutti_setting_name(NULL, name, list);
        return config_modify(&config->config, list, value);
    }
    snprintf(list, sizeof(list), "%s", component);
    for (char *rest = list, *one; status == UCC_OK && (one = tutti_text_next(&rest, ","));)
        status = config_modify_in(&config->config, one, name, value);
    return status;
}

void ucc_context_config_print(ucc_context_config_h config, FILE *stream, const char *title,
                              ucc_config_print_flags_t flags)
{
    if (config && stream)
        config_print(&config->config, stream, title, flags);
}

void ucc_context_config_release(ucc_context_config_h config)
{
    if (config)
        config_free(&config->config);
    free(config);
}

ucc_status_t tutti_config_clone(const struct ucc_context_config *config,
                                ucc_context_config_h            *clone)
{
    return config_new(&config->config.variables, clone);
}

const tutti_core_settings_t *tutti_config_core(const struct ucc_context_config *config)
{
    return &config->config.core;
}

bool tutti_config_allows(const struct ucc_context_config *config, const tutti_component_t *tl)
{
    const tutti_config_part_t *part = &config->config.parts[config_index(tl)];
    return part->allowed && (part->requested || !tl->tl.on_request);
}

const void *tutti_config_settings(const struct ucc_context_config *config,
                                  const tutti_component_t         *tl)
{
    return config->config.parts[config_index(tl)].settings;
}

const tutti_tune_t *tutti_config_tune(const struct ucc_context_config *config,
                                      const tutti_component_t         *tl)
{
    return &config->config.parts[config_index(tl)].tune;
}
