/* Judges the names of variables. */
#include "core/config/spelling.h"

#include "utils/log.h"
#include "utils/text.h"

#include <fnmatch.h>
#include <limits.h>
#include <string.h>

/* A variable with the caller's prefix may be the caller's own, as PyTorch's TORCH_UCC_* are. It
 * counts as misspelt only within this many edits of one of ours. */
#define SPELLING_SLIPS 2

static const char *const spelling_components[][9] = {
    [TUTTI_KIND_TL] = {"cuda", "mlx5", "nccl", "rccl", "self", "sharp", "shm", "ucp", NULL},
    [TUTTI_KIND_MC] = {"cpu", "cuda", "rocm", NULL}};

/* What steers parts of UCC 1.8 that Tutti does without, as patterns of fnmatch(3). */
static const char *const spelling_ignored[] = {
    "@(PROFILE_@(MODE|FILE|LOG_SIZE)|CHECK_ASYMMETRIC_DT|INTERNAL_OOB)",
    "LOG_@(FILE_SIZE|FILE_ROTATE|BUFFER|DATA_SIZE|PRINT_ENABLE|LEVEL_TRIGGER)",
    "@(LOCK_FREE_PROGRESS_Q|TEAM_IDS_POOL_SIZE|THROTTLE_PROGRESS)", "@(CL|TL|MC)_*_LOG_LEVEL",
    "?(@(CL|TL)_*_)@(USE_TUNING|MIN_TEAM_SIZE)",
    "@(CL_BASIC_TUNE|CL_HIER_*|CL_DOCA_UROM_*|EC_*|SYSINFO_*|MC_*_MPOOL_@(ELEM_SIZE|MAX_ELEMS))",
    "TL_UCP_*@(_RADIX|_NUM_POSTS|_PIPELINE|_BIDIRECTIONAL|NPOLLS|_RECV_ZCOPY|_AVG_PRE_OP)",
    "TL_UCP_@(ALLTOALLV_HYBRID|ALLTOALL_ONESIDED|ALLREDUCE_SLIDING_WIN|SERVICE)_*",
    "TL_UCP_@(USE_TOPO|RANKS_REORDERING|PRECONNECT|PRE_REG_MEM|LOCAL_COPY_TYPE)",
    "TL_UCP_@(MEMTYPE_COPY_ENABLE|EXPORTED_MEMORY_HANDLE)",
    "TL_CUDA_@(MAX_CONCURRENT|SCRATCH_SIZE|TOPO_CACHE_ENABLE|NVLS_*|*_RING_*|*_USE_COPY_ENGINE)",
    "TL_NCCL_@(SYNC|BLOCKING|LAZY_INIT)",
    "TL_MLX5_@(ASR_BARRIER|DM_*|ALLTOALL_*|NUM_DCI_QPS|DC_THRESHOLD|QP_*)",
    "TL_MLX5_MCAST_@(SX_*|RX_DEPTH|POST_RECV_THRESH|WINDOW_SIZE|MAX_PUSH_SEND|MAX_EAGER|TIMEOUT)",
    "TL_MLX5_MCAST_@(ONE_SIDED_*|ZERO_COPY_*|GROUP_COUNT)",
    "TL_MLX5_MCAST_@(CUDA_MEM|HCA_COPY)_ENABLE",
    /* Containers and environment modules say with these where a package lies. */
    "@(HOME|DIR|ROOT|PATH|PREFIX|VERSION|*_DIR)", NULL};

typedef struct spelling_search {
    const char *name;
    char       *nearest;
    unsigned    distance;
} spelling_search_t;

static void spelling_try(spelling_search_t *search, const tutti_component_t *owner,
                         const char *setting)
{
    char candidate[TUTTI_NAME_BYTES];

    tutti_setting_name(owner, setting, candidate);
    const unsigned distance = tutti_text_distance(search->name, candidate);
    if (distance < search->distance) {
        search->distance = distance;
        memcpy(search->nearest, candidate, sizeof(candidate));
    }
}

static void spelling_try_table(spelling_search_t *search, const tutti_component_t *owner,
                               const tutti_setting_t *table)
{
    for (; table && table->name; table++)
        spelling_try(search, owner, table->name);
}

static bool spelling_belongs_to(const char *name, const tutti_component_t *component)
{
    char start[TUTTI_NAME_BYTES];

    tutti_setting_name(component, "", start);
    return strncmp(name, start, strlen(start)) == 0;
}

/* One environment serves machines with different plugins, so an absent one's names are no slip. */
static bool spelling_is_for_absent(const char *name)
{
    size_t                   count;
    const tutti_component_t *components = tutti_components(&count);

    for (size_t i = 0; i < count; i++)
        if (spelling_belongs_to(name, &components[i]))
            return !tutti_component_loaded(&components[i]);
    for (tutti_kind_t kind = TUTTI_KIND_TL; kind <= TUTTI_KIND_MC; kind++)
        for (const char *const *known = spelling_components[kind]; *known; known++)
            if (spelling_belongs_to(name, &(tutti_component_t){.kind = kind, .name = *known}))
                return true;
    return false;
}

tutti_name_kind_t tutti_spelling_check(const char *name, char nearest[TUTTI_NAME_BYTES])
{
    spelling_search_t        search = {name, nearest, UINT_MAX};
    size_t                   count;
    const tutti_component_t *components = tutti_components(&count);

    spelling_try_table(&search, NULL, tutti_lib_settings);
    spelling_try_table(&search, NULL, tutti_context_settings);
    spelling_try(&search, NULL, "CL_BASIC_TLS");
    for (const tutti_component_t *owner = components; owner < components + count; owner++) {
        spelling_try_table(&search, owner, owner->head.settings);
        if (owner->kind == TUTTI_KIND_TL)
            spelling_try_table(&search, owner, tutti_tl_settings);
    }
    if (spelling_is_for_absent(name))
        return TUTTI_NAME_IGNORED;
    if (search.distance == 0)
        return TUTTI_NAME_SETTING;
    for (const char *const *pattern = spelling_ignored; *pattern; pattern++)
        if (fnmatch(*pattern, name, FNM_EXTMATCH) == 0)
            return TUTTI_NAME_IGNORED;
    return TUTTI_NAME_UNKNOWN;
}

void tutti_spelling_warn(const tutti_variables_t *variables)
{
    for (size_t i = 0; i < variables->count; i++) {
        const tutti_variable_t *variable = &variables->items[i];
        char                    nearest[TUTTI_NAME_BYTES];
        const tutti_name_kind_t kind = tutti_spelling_check(variable->name, nearest);

        if (kind == TUTTI_NAME_IGNORED)
            tutti_log(TUTTI_LOG_INFO, "%s has no effect here", variable->origin);
        if (kind == TUTTI_NAME_UNKNOWN &&
            (!variable->prefixed || tutti_text_distance(variable->name, nearest) <= SPELLING_SLIPS))
            tutti_warn_once("%s is not a setting; the nearest is %s%s", variable->origin,
                            variable->prefixed ? variables->prefix : "UCC_", nearest);
    }
}

bool tutti_spelling_knows(tutti_kind_t kind, const char *name)
{
    return tutti_text_find(name, spelling_components[kind]) >= 0;
}

void tutti_spelling_print_ignored(FILE *stream)
{
    fputs("\n# Accepted without effect, as are the settings of absent components:\n", stream);
    for (const char *const *pattern = spelling_ignored; *pattern; pattern++)
        fprintf(stream, "#   UCC_%s\n", *pattern);
}
