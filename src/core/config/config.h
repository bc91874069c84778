/* The library object, and the settings that it and a context are made from. */
#ifndef TUTTI_CORE_CONFIG_H
#define TUTTI_CORE_CONFIG_H

#include "core/config/settings.h"
#include "core/config/tune.h"

struct ucc_lib_info {
    ucc_thread_mode_t    thread_mode;
    ucc_coll_sync_type_t sync_type;
    tutti_variables_t    variables; /* Its contexts' settings start from these. */
    struct ucc_lib_info *next;
};

#define TUTTI_BITS_UP_TO(last) (2 * (uint64_t)(last)-1)

/* A client that was built for a later 1.x is served until it sets a bit that we do not know. */
static inline ucc_status_t tutti_mask_check(const char *where, uint64_t mask, uint64_t known)
{
    return mask & ~known
               ? tutti_fail(UCC_ERR_NOT_SUPPORTED, "%s has bit %d, which UCC API %d.%d lacks",
                            where, __builtin_ctzll(mask & ~known), UCC_API_MAJOR, UCC_API_MINOR)
               : UCC_OK;
}

/* What a config holds for one component. */
typedef struct tutti_config_part {
    void        *settings;
    tutti_tune_t tune;
    bool         allowed;
    bool         requested; /* See a TL's `on_request`. */
} tutti_config_part_t;

/* Variables, and all that is parsed from them. */
typedef struct tutti_config {
    tutti_kind_t          kind; /* The library's config covers the MCs, and a context's the TLs. */
    tutti_variables_t     variables;
    tutti_core_settings_t core;
    tutti_config_part_t  *parts; /* In the order of tutti_components. */
} tutti_config_t;

struct ucc_lib_config {
    tutti_config_t config;
};

struct ucc_context_config {
    tutti_config_t config;
};

/* Parses a copy of `variables`. */
ucc_status_t tutti_config_init(tutti_config_t *config, tutti_kind_t kind,
                               const tutti_variables_t *variables);

/* Makes the log follow the settings. */
ucc_status_t tutti_config_apply_log(const tutti_core_settings_t *core);

/* A context takes its own copy, since the caller may release the original at once. */
ucc_status_t tutti_config_clone(const struct ucc_context_config *config,
                                ucc_context_config_h            *clone);

const tutti_core_settings_t *tutti_config_core(const struct ucc_context_config *config);

/* Whether the settings let the TL run. */
bool tutti_config_allows(const struct ucc_context_config *config, const tutti_component_t *tl);

/* The TL's filled settings struct. */
const void *tutti_config_settings(const struct ucc_context_config *config,
                                  const tutti_component_t         *tl);

/* UCC_TL_<NAME>_TUNE, which every TL has. */
const struct tutti_tune *tutti_config_tune(const struct ucc_context_config *config,
                                           const tutti_component_t         *tl);

#endif
