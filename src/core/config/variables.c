/* Gathers variables from files, the environment and the modify calls. */
#include "core/config/variables.h"

#include "utils/log.h"
#include "utils/text.h"

#include <ini.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VARIABLES_MAX_COUNT       4096
#define VARIABLES_MAX_VALUE_BYTES 65536
#define VARIABLES_MAX_FILE_BYTES  (1 << 20)

/* A file on its way through inih. */
typedef struct variables_file {
    tutti_variables_t *variables;
    const char        *path;
    char              *rest;
    char              *line;
    const char        *inih_line; /* inih's copy of the line's start. */
    unsigned           number;
    ucc_status_t       status;
} variables_file_t;

static ucc_status_t variables_no_memory(void)
{
    return tutti_fail(UCC_ERR_NO_MEMORY, "no memory for the settings");
}

ucc_status_t tutti_variables_init(tutti_variables_t *variables, const char *prefix)
{
    *variables = (tutti_variables_t){.prefix = "UCC_"};
    if (prefix && *prefix &&
        snprintf(variables->prefix, TUTTI_NAME_BYTES, "%s_UCC_", prefix) >= TUTTI_NAME_BYTES / 2)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "the prefix '%.40s...' is too long", prefix);
    tutti_text_upper(variables->prefix);
    return UCC_OK;
}

static void variable_free(tutti_variable_t *variable)
{
    free(variable->value);
    free(variable->origin);
}

void tutti_variables_free(tutti_variables_t *variables)
{
    for (size_t i = 0; i < variables->count; i++)
        variable_free(&variables->items[i]);
    free(variables->items);
    variables->items = NULL;
    variables->count = 0;
}

/* Appends `like`, with its own copies of the two strings. */
static ucc_status_t variables_append(tutti_variables_t *variables, const tutti_variable_t *like,
                                     const char *value, const char *origin)
{
    if (variables->count == VARIABLES_MAX_COUNT)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: more than %d settings", origin,
                          VARIABLES_MAX_COUNT);
    if (strlen(value) > VARIABLES_MAX_VALUE_BYTES)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: the value is longer than %d bytes", origin,
                          VARIABLES_MAX_VALUE_BYTES);
    tutti_variable_t *items = reallocarray(variables->items, variables->count + 1, sizeof(*items));
    if (!items)
        return variables_no_memory();
    variables->items = items;

    tutti_variable_t *item = &items[variables->count];
    *item                  = *like;
    item->value            = strdup(value);
    item->origin           = strdup(origin);
    if (!item->value || !item->origin) {
        variable_free(item);
        return variables_no_memory();
    }
    variables->count++;
    return UCC_OK;
}

ucc_status_t tutti_variables_copy(const tutti_variables_t *variables, tutti_variables_t *copy)
{
    ucc_status_t status = UCC_OK;

    *copy       = *variables;
    copy->items = NULL;
    copy->count = 0;
    for (size_t i = 0; i < variables->count && status == UCC_OK; i++) {
        const tutti_variable_t *item = &variables->items[i];
        status                       = variables_append(copy, item, item->value, item->origin);
    }
    if (status != UCC_OK)
        tutti_variables_free(copy);
    return status;
}

/* Text that was pasted from a web page has no-break spaces. */
static void variables_plain_spaces(char *text)
{
    for (char *at = text; (at = strstr(at, "\u00a0"));)
        at[0] = at[1] = ' ';
}

/* Leaves one line, without the spaces and quotes around it. */
static void variable_tidy(char *value)
{
    variables_plain_spaces(value);
    for (char *at = value; (at = strpbrk(at, "\t\r\n"));)
        *at = ' ';
    char        *start  = tutti_text_trim(value);
    const size_t length = strlen(start);
    if (length >= 2 && strchr("\"'", start[0]) && start[length - 1] == start[0]) {
        start[length - 1] = '\0';
        start             = tutti_text_trim(start + 1);
    }
    memmove(value, start, strlen(start) + 1);
}

/* `name` is in capitals. One that has neither of our prefixes is somebody else's. */
static ucc_status_t variables_add(tutti_variables_t *variables, tutti_source_t source,
                                  const char *name, const char *value, const char *origin)
{
    const size_t     prefix_bytes = strlen(variables->prefix);
    tutti_variable_t like         = {.source = source};

    like.prefixed = prefix_bytes > 4 && strncmp(name, variables->prefix, prefix_bytes) == 0;
    if (!like.prefixed && strncmp(name, "UCC_", 4) != 0)
        return UCC_OK;
    snprintf(like.name, sizeof(like.name), "%s", name + (like.prefixed ? prefix_bytes : 4));

    const ucc_status_t status = variables_append(variables, &like, value, origin);
    if (status == UCC_OK)
        variable_tidy(variables->items[variables->count - 1].value);
    return status;
}

/* Drops the variables from `source`: all, or those called `name`. */
static void variables_forget(tutti_variables_t *variables, tutti_source_t source, const char *name)
{
    size_t kept = 0;

    for (size_t i = 0; i < variables->count; i++) {
        tutti_variable_t *item = &variables->items[i];
        if (item->source == source && (!name || strcmp(item->name, name) == 0))
            variable_free(item);
        else
            variables->items[kept++] = *item;
    }
    variables->count = kept;
}

ucc_status_t tutti_variables_set(tutti_variables_t *variables, const char *name, const char *value)
{
    char full[TUTTI_NAME_BYTES];

    snprintf(full, sizeof(full), "UCC_%s", name);
    variables_forget(variables, TUTTI_FROM_CALL, name);
    return variables_add(variables, TUTTI_FROM_CALL, full, value, full);
}

ucc_status_t tutti_variables_read_environment(tutti_variables_t *variables)
{
    ucc_status_t status = UCC_OK;

    variables_forget(variables, TUTTI_FROM_ENVIRONMENT, NULL);
    for (char **entry = environ; entry && *entry && status == UCC_OK; entry++) {
        const char *equals = strchr(*entry, '=');
        char        typed[TUTTI_NAME_BYTES];
        if (!equals)
            continue;
        snprintf(typed, sizeof(typed), "%.*s", (int)(equals - *entry), *entry);
        char *name = tutti_text_trim(typed);
        tutti_text_upper(name);
        status = variables_add(variables, TUTTI_FROM_ENVIRONMENT, name, equals + 1, name);
    }
    return status;
}

/* Gives inih a line. It would take an indented one as the continuation of a value. */
static char *file_next_line(char *buffer, int bytes, void *arg)
{
    variables_file_t *file = arg;

    if (!file->rest || file->status != UCC_OK)
        return NULL;
    char *line = file->rest;
    char *end  = line + strcspn(line, "\r\n");
    file->rest = !*end ? NULL : end + 1 + (end[0] == '\r' && end[1] == '\n');
    *end       = '\0';

    variables_plain_spaces(line);
    file->number++;
    file->line      = tutti_text_trim(line);
    file->inih_line = buffer;
    snprintf(buffer, (size_t)bytes, "%s", file->line);
    return buffer;
}

/* A comment starts after a space and any closing quote. In TUNE, '#' joins tokens instead. */
static void file_cut_comment(const char *name, char *value)
{
    const char *marks  = strstr(name, "TUNE") ? ";" : ";#";
    char       *closer = *value && strchr("\"'", *value) ? strchr(value + 1, *value) : NULL;

    for (char *at = closer ? closer : value; (at = strpbrk(at, closer ? ";#" : marks)); at++) {
        if (at[-1] == ' ' || at[-1] == '\t') {
            *at = '\0';
            return;
        }
    }
}

static int file_take_pair(void *arg, const char *section, const char *key, const char *value)
{
    variables_file_t *file = arg;
    char              typed[TUTTI_NAME_BYTES], origin[PATH_MAX];

    /* UCC's conditional sections tune its own algorithms for one model of CPU. */
    if (strchr(section, '=')) {
        tutti_warn_once("%s: sections with conditions are skipped; TUNE takes team sizes as [2-8]",
                        file->path);
        return 1;
    }
    snprintf(typed, sizeof(typed), "%s", key);
    tutti_text_upper(typed);
    char *name = strncmp(typed, "EXPORT ", 7) == 0 ? tutti_text_trim(typed + 7) : typed;
    snprintf(origin, sizeof(origin), "%s:%u: %s", file->path, file->number, name);
    if (!strstr(name, "UCC_") || name[strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_")]) {
        file->status = tutti_fail(UCC_ERR_INVALID_PARAM,
                                  "%s: a name is one word that starts with UCC_", origin);
        return 0;
    }

    /* inih's copy ends after 200 bytes, so the value comes from the same place in our own line. */
    char *whole = file->line + (value - file->inih_line);
    file_cut_comment(name, whole);
    file->status = variables_add(file->variables, TUTTI_FROM_FILE, name, whole, origin);
    return file->status == UCC_OK;
}

/* `text` has room for one byte more than a file may hold. */
static ucc_status_t file_load(const char *path, char *text)
{
    ucc_status_t status = UCC_OK;
    FILE        *stream = fopen(path, "re");

    if (!stream)
        return tutti_fail(UCC_ERR_NOT_FOUND, "cannot open the settings file %s: %m", path);
    const size_t bytes = fread(text, 1, VARIABLES_MAX_FILE_BYTES + 1, stream);
    if (ferror(stream))
        status = tutti_fail(UCC_ERR_IO_ERROR, "cannot read the settings file %s: %m", path);
    else if (bytes > VARIABLES_MAX_FILE_BYTES)
        status = tutti_fail(UCC_ERR_INVALID_PARAM, "%s is larger than 1 MiB", path);
    else if (memchr(text, '\0', bytes))
        status = tutti_fail(UCC_ERR_INVALID_PARAM, "%s holds NUL bytes; save it as UTF-8", path);
    else
        text[bytes] = '\0';
    fclose(stream);
    return status;
}

ucc_status_t tutti_variables_read_file(tutti_variables_t *variables, const char *path)
{
    char *text = malloc(VARIABLES_MAX_FILE_BYTES + 1);
    if (!text)
        return variables_no_memory();

    variables_file_t file = {variables, path, text, .status = file_load(path, text)};
    const int        bad  = ini_parse_stream(file_next_line, &file, file_take_pair, &file);
    free(text);
    if (file.status == UCC_OK && bad)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s:%d: expected NAME = VALUE", path, bad);
    return file.status;
}

const tutti_variable_t *tutti_variables_find(const tutti_variables_t *variables, const char *name,
                                             const char *general)
{
    const tutti_variable_t *best        = NULL;
    unsigned                best_weight = 0;

    for (size_t i = 0; i < variables->count; i++) {
        const tutti_variable_t *item   = &variables->items[i];
        const bool              exact  = strcmp(item->name, name) == 0;
        const unsigned          weight = item->source * 4 + item->prefixed * 2 + exact;
        if ((exact || (general && strcmp(item->name, general) == 0)) && weight >= best_weight) {
            best        = item;
            best_weight = weight;
        }
    }
    return best;
}
