/* Opens and closes the library. */
#include "core/coll/request.h"
#include "core/config/config.h"
#include "core/context.h"

#include "core/config/client.h"
#include "utils/log.h"

#include <ucc/api/tutti_ext.h>

#include <pthread.h>
#include <stdlib.h>

static pthread_mutex_t lib_lock = PTHREAD_MUTEX_INITIALIZER; /* Guards what follows. */
static ucc_lib_h       lib_list;
static bool            lib_mcs_opened;
static tutti_config_t  lib_first_config; /* The MCs keep their settings for the process's life. */

void ucc_get_version(unsigned *major, unsigned *minor, unsigned *release)
{
    if (major)
        *major = UCC_API_MAJOR;
    if (minor)
        *minor = UCC_API_MINOR;
    if (release)
        *release = 0;
}

const char *ucc_get_version_string(void)
{
    return UCC_VERSION_STRING;
}

unsigned tutti_ext_version(void)
{
    return TUTTI_EXT_VERSION;
}

static ucc_status_t lib_open_mcs(const tutti_variables_t *variables)
{
    size_t                   count;
    const tutti_component_t *components = tutti_components(&count);

    if (!lib_mcs_opened) {
        const ucc_status_t status = tutti_config_init(&lib_first_config, TUTTI_KIND_MC, variables);
        if (status != UCC_OK)
            return status;
        for (size_t i = 0; i < count; i++)
            if (components[i].kind == TUTTI_KIND_MC && tutti_component_loaded(&components[i]))
                tutti_component_open(&components[i], lib_first_config.parts[i].settings);
        lib_mcs_opened = true;
    }
    if (tutti_mc_for(UCC_MEMORY_TYPE_HOST))
        return UCC_OK;
    for (size_t i = 0; i < count; i++)
        if (components[i].kind == TUTTI_KIND_MC && components[i].reason)
            tutti_warn_once("mc/%s is not usable: %s", components[i].name, components[i].reason);
    return tutti_fail(UCC_ERR_NO_RESOURCE, "no plugin in %s/ucc serves host memory",
                      tutti_library_directory());
}

static ucc_status_t lib_take_params(ucc_lib_h lib, const ucc_lib_params_t *params)
{
    if (tutti_mask_check("ucc_init: mask", params->mask,
                         TUTTI_BITS_UP_TO(UCC_LIB_PARAM_FIELD_SYNC_TYPE)) != UCC_OK)
        return UCC_ERR_NOT_SUPPORTED;
    if (params->mask & UCC_LIB_PARAM_FIELD_THREAD_MODE)
        lib->thread_mode = params->thread_mode;
    if (params->mask & UCC_LIB_PARAM_FIELD_SYNC_TYPE)
        lib->sync_type = params->sync_type;
    if (lib->thread_mode > UCC_THREAD_MULTIPLE)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_init: %d is no thread mode",
                          lib->thread_mode);
    if (lib->sync_type > UCC_SYNC_COLLECTIVES)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_init: %d is no sync type", lib->sync_type);
    return UCC_OK;
}

ucc_status_t ucc_init_version(unsigned api_major, unsigned api_minor,
                              const ucc_lib_params_t *params, ucc_lib_config_h config,
                              ucc_lib_h *lib)
{
    ucc_status_t status;

    if (!params || !config || !lib)
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_init: %s is NULL",
                          !params   ? "params"
                          : !config ? "config"
                                    : "lib");
    *lib = NULL;
    if (api_major != UCC_API_MAJOR)
        return tutti_fail(UCC_ERR_NOT_SUPPORTED,
                          "the program is built for UCC API %u.%u, and " PACKAGE_STRING
                          " serves %d.x",
                          api_major, api_minor, UCC_API_MAJOR);
    ucc_lib_h opened = calloc(1, sizeof(*opened));
    if (!opened)
        return tutti_open_mpi_guard(
            &config->config.variables,
            tutti_fail(UCC_ERR_NO_MEMORY, "no memory for the library object"));
    if ((status = lib_take_params(opened, params)) != UCC_OK ||
        (status = tutti_config_apply_log(&config->config.core)) != UCC_OK ||
        (status = tutti_variables_copy(&config->config.variables, &opened->variables)) != UCC_OK)
        goto free_lib;

    pthread_mutex_lock(&lib_lock);
    if ((status = lib_open_mcs(&opened->variables)) == UCC_OK) {
        opened->next = lib_list;
        lib_list     = opened;
    }
    pthread_mutex_unlock(&lib_lock);
    if (status != UCC_OK)
        goto free_lib;
    tutti_log(TUTTI_LOG_INFO, PACKAGE_STRING " in %s serves UCC API %u.%u",
              tutti_library_directory(), api_major, api_minor);
    *lib = opened;
    return UCC_OK;

free_lib:
    tutti_variables_free(&opened->variables);
    free(opened);
    return tutti_open_mpi_guard(&config->config.variables, status);
}

/* Never reads through the handle, which may have been freed. */
static bool lib_find(ucc_lib_h lib, bool unlink)
{
    pthread_mutex_lock(&lib_lock);
    ucc_lib_h *link = &lib_list;
    while (*link && *link != lib)
        link = &(*link)->next;
    const bool found = *link != NULL;
    if (found && unlink)
        *link = (*link)->next;
    pthread_mutex_unlock(&lib_lock);
    return found;
}

bool tutti_lib_is_open(ucc_lib_h lib)
{
    return lib_find(lib, false);
}

ucc_status_t ucc_finalize(ucc_lib_h lib)
{
    if (tutti_context_calling_back() && tutti_context_calling_back()->lib == lib)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "ucc_finalize: a callback cannot finalize its own library");
    if (!lib_find(lib, true))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_finalize: the library is not open");
    tutti_contexts_end(lib);
    tutti_log_repeats();
    tutti_variables_free(&lib->variables);
    free(lib);
    return UCC_OK;
}

ucc_status_t ucc_lib_get_attr(ucc_lib_h lib, ucc_lib_attr_t *attr)
{
    if (!attr || !tutti_lib_is_open(lib))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "ucc_lib_get_attr: %s",
                          attr ? "the library is not open" : "attr is NULL");
    if (tutti_mask_check("ucc_lib_get_attr: mask", attr->mask,
                         TUTTI_BITS_UP_TO(UCC_LIB_ATTR_FIELD_SYNC_TYPE)) != UCC_OK)
        return UCC_ERR_NOT_SUPPORTED;
    if (attr->mask & UCC_LIB_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = lib->thread_mode;
    if (attr->mask & UCC_LIB_ATTR_FIELD_COLL_TYPES)
        attr->coll_types = TUTTI_ALL_COLL_TYPES;
    if (attr->mask & UCC_LIB_ATTR_FIELD_REDUCTION_TYPES)
        attr->reduction_types = UCC_MASK(UCC_OP_LAST);
    if (attr->mask & UCC_LIB_ATTR_FIELD_SYNC_TYPE)
        attr->sync_type = lib->sync_type;
    return UCC_OK;
}
