/* The plugins found beside the library. They are loaded once and stay for the process's life. */
#ifndef TUTTI_CORE_PLUGIN_H
#define TUTTI_CORE_PLUGIN_H

#include <ucc/api/tutti_tl.h>

typedef enum { TUTTI_KIND_TL, TUTTI_KIND_MC } tutti_kind_t;

typedef struct tutti_component {
    tutti_kind_t kind;
    const char  *name;   /* "shm" */
    const char  *reason; /* Why it was skipped, or why an MC did not open; else NULL. */
    union {              /* A copy of its table, zero past the plugin's own size. */
        tutti_plugin_head_t head;
        tutti_tl_t          tl;
        tutti_mc_t          mc;
    };
} tutti_component_t;

/* "tl" or "mc" */
const char *tutti_kind_name(tutti_kind_t kind);

/* False for a plugin that was skipped, whose table is all zero. */
static inline bool tutti_component_loaded(const tutti_component_t *component)
{
    return component->head.size != 0;
}

/* The directory that holds this library. */
const char *tutti_library_directory(void);

/* Only the first call acts. `path` lists directories to search before our own, joined by ':'. */
ucc_status_t tutti_components_load(const char *path);

/* Opens an MC and registers it, or else gives it a `reason`. `settings` must never be freed. */
void tutti_component_open(const tutti_component_t *mc, const void *settings);

/* Takes a name in any letter case. Gives skipped components too, and NULL where there is none. */
const tutti_component_t *tutti_component_find(tutti_kind_t kind, const char *name);

/* Sorted by kind and name. At most TUTTI_MAX_TLS TLs have no `reason`. */
const tutti_component_t *tutti_components(size_t *count);

#endif
