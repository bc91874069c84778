/* Parses UCC's TUNE syntax: tokens joined by '#', each of parts joined by ':' in any order. */
#include "core/config/tune.h"

#include "core/mem/memory.h"
#include "utils/hash.h"
#include "utils/names.h"
#include "utils/text.h"

#include <stdlib.h>
#include <string.h>

#define TUNE_MAX_RULES  4096
#define TUNE_MAX_RANGES 64

typedef enum {
    TUNE_COLLS,
    TUNE_MEMORY,
    TUNE_BYTES,
    TUNE_RANKS,
    TUNE_SCORE,
    TUNE_ALGORITHM
} tune_part_t;

typedef struct tune_ranges {
    size_t count;
    size_t low[TUNE_MAX_RANGES], high[TUNE_MAX_RANGES];
} tune_ranges_t;

typedef struct tune_token {
    const char   *variable;
    char          text[128]; /* Its start as typed, for messages. */
    unsigned      parts;     /* Bits 1 << tune_part_t. */
    uint64_t      coll_types, mem_types;
    tune_ranges_t bytes, ranks;
    unsigned      score;
    const char   *algorithm;
} tune_token_t;

static ucc_status_t tune_refuse(const tune_token_t *token, const char *word, const char *complaint)
{
    return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: in '%s', '%.60s' %s", token->variable,
                      token->text, word, complaint);
}

static int tune_find_memory(const char *word)
{
    for (int type = 0; type < UCC_MEMORY_TYPE_LAST; type++)
        if (tutti_text_same(word, tutti_memory_type_name((ucc_memory_type_t)type)))
            return type;
    return -1;
}

/* A list of collectives or one of memory types. Its first word tells which. */
static ucc_status_t tune_read_names(tune_token_t *token, char *list, tune_part_t *part)
{
    uint64_t mask = 0;

    for (char *word; (word = tutti_text_next(&list, ","));) {
        const int coll = tutti_text_find(word, tutti_coll_names), memory = tune_find_memory(word);
        if (coll < 0 && memory < 0)
            return tune_refuse(token, word, "is no collective or memory type, nor starts with @");
        if (mask && (coll >= 0) != (*part == TUNE_COLLS))
            return tune_refuse(token, word, "needs ':' before it, not ','");
        *part = coll >= 0 ? TUNE_COLLS : TUNE_MEMORY;
        mask |= UCC_BIT(coll >= 0 ? coll : memory);
    }
    if (!mask)
        return tune_refuse(token, ",", "is an empty list");
    *(*part == TUNE_COLLS ? &token->coll_types : &token->mem_types) = mask;
    return UCC_OK;
}

static bool tune_read_bound(char *text, tune_part_t part, size_t *bound)
{
    unsigned ranks;

    if (part == TUNE_BYTES)
        return tutti_text_to_bytes(tutti_text_trim(text), bound);
    if (!tutti_text_to_uint(tutti_text_trim(text), &ranks))
        return false;
    *bound = ranks;
    return true;
}

/* LOW-HIGH, joined by ','. A team size may also stand alone. */
static ucc_status_t tune_read_ranges(tune_token_t *token, char *list, tune_part_t part)
{
    tune_ranges_t *ranges = part == TUNE_BYTES ? &token->bytes : &token->ranks;
    size_t         n      = 0;

    for (char *item; (item = tutti_text_next(&list, ",")); n++) {
        char typed[64];
        snprintf(typed, sizeof(typed), "%s", item);
        if (n == TUNE_MAX_RANGES)
            return tune_refuse(token, typed, "is past the limit of 64 ranges in a list");
        char *low = strsep(&item, "-"), *high = item || part == TUNE_BYTES ? item : low;
        if (!high || !tune_read_bound(low, part, &ranges->low[n]) ||
            !tune_read_bound(high, part, &ranges->high[n]))
            return tune_refuse(token, typed,
                               part == TUNE_BYTES ? "is no score, and no range such as 4K-inf"
                                                  : "is no team size such as 8 or 2-inf");
        if (ranges->low[n] > ranges->high[n])
            return tune_refuse(token, typed, "ends before it starts");
    }
    ranges->count = n;
    return n ? UCC_OK : tune_refuse(token, "[]", "is an empty list");
}

static ucc_status_t tune_read_part(tune_token_t *token, char *text, tune_part_t *part)
{
    char *last = text + strlen(text) - 1;

    if (*text == '@') {
        *part            = TUNE_ALGORITHM;
        token->algorithm = tutti_text_trim(text + 1);
        return UCC_OK;
    }
    if (*text == '[') {
        if (*last != ']')
            return tune_refuse(token, text, "lacks its ]");
        *last = '\0';
        return tune_read_ranges(token, text + 1, *part = TUNE_RANKS);
    }
    if (tutti_text_to_uint(text, &token->score)) {
        *part = TUNE_SCORE;
        return UCC_OK;
    }
    if (strchr("0123456789", *text))
        return tune_read_ranges(token, text, *part = TUNE_BYTES);
    return tune_read_names(token, text, part);
}

static ucc_status_t tune_read_token(tune_token_t *token, char *text)
{
    static const char *const part_names[] = {"collectives", "memory types", "sizes",
                                             "team sizes",  "score",        "algorithm"};

    snprintf(token->text, sizeof(token->text), "%s", text);
    for (char *item; (item = tutti_text_next(&text, ":"));) {
        tune_part_t        part   = TUNE_COLLS;
        const ucc_status_t status = tune_read_part(token, item, &part);
        if (status != UCC_OK)
            return status;
        if (token->parts & UCC_BIT(part))
            return tune_refuse(token, part_names[part], "is given twice; '#' starts a new token");
        token->parts |= UCC_BIT(part);
    }
    if (!(token->parts & (UCC_BIT(TUNE_SCORE) | UCC_BIT(TUNE_ALGORITHM))))
        return tutti_fail(UCC_ERR_INVALID_PARAM, "%s: '%s' has neither a score nor an @algorithm",
                          token->variable, token->text);
    return UCC_OK;
}

static ucc_status_t tune_add_rules(tutti_tune_t *tune, const tune_token_t *token,
                                   ucc_coll_type_t type, tutti_choice_t choice)
{
    const size_t count = tune->count + token->bytes.count * token->ranks.count;
    if (count > TUNE_MAX_RULES)
        return tutti_fail(UCC_ERR_INVALID_PARAM,
                          "%s: more than %d combinations of a collective, "
                          "a size range and a team size",
                          token->variable, TUNE_MAX_RULES);
    tutti_tune_rule_t *rules = reallocarray(tune->rules, count, sizeof(*rules));
    if (!rules)
        return tutti_fail(UCC_ERR_NO_MEMORY, "no memory for %s", token->variable);
    tune->rules = rules;

    for (size_t b = 0; b < token->bytes.count; b++)
        for (size_t r = 0; r < token->ranks.count; r++)
            rules[tune->count++] = (tutti_tune_rule_t){
                .coll_type = type,
                .mem_types = token->mem_types,
                .min_bytes = token->bytes.low[b],
                .max_bytes = token->bytes.high[b],
                .min_ranks = (uint32_t)token->ranks.low[r],
                .max_ranks = (uint32_t)token->ranks.high[r],
                .has_score = token->parts & UCC_BIT(TUNE_SCORE),
                .score     = token->score,
                .choice    = choice,
            };
    return UCC_OK;
}

static ucc_status_t tune_refuse_algorithm(const tune_token_t *token, ucc_coll_type_t type)
{
    char   complaint[256];
    size_t used = (size_t)snprintf(complaint, sizeof(complaint),
                                   "is not among the algorithms of %s:", tutti_coll_name(type));

    const tutti_algorithm_t *algorithm;
    for (unsigned i = 0; used < sizeof(complaint) && (algorithm = tutti_algorithm_at(type, i)); i++)
        used += (size_t)snprintf(complaint + used, sizeof(complaint) - used, " %s",
                                 tutti_algorithm_name(algorithm));
    return tune_refuse(token, token->algorithm, complaint);
}

/* A token that names no collective applies to all that have its algorithm. */
static ucc_status_t tune_expand(tutti_tune_t *tune, const tune_token_t *token, bool runs_plans)
{
    /* What UCC's TLs with direct paths call their algorithms. */
    static const char *const direct[] = {"auto", "ring", "linear", "nvls", "p2p", "bcopy",
                                         "0",    "1",    "2",      "3",    NULL};
    const bool               named =
        token->algorithm && (runs_plans || tutti_text_find(token->algorithm, direct) < 0);
    const size_t before = tune->count;

    for (unsigned i = 0; i < TUTTI_COLL_TYPE_COUNT; i++) {
        const ucc_coll_type_t type   = (ucc_coll_type_t)UCC_BIT(i);
        tutti_choice_t        choice = {0};
        if (!(token->coll_types & type))
            continue;
        if (named && !tutti_algorithm_find(type, token->algorithm, &choice)) {
            if (token->parts & UCC_BIT(TUNE_COLLS))
                return tune_refuse_algorithm(token, type);
            continue;
        }
        const ucc_status_t status =
            tune_add_rules(tune, token, type, runs_plans ? choice : (tutti_choice_t){0});
        if (status != UCC_OK)
            return status;
    }
    if (named && tune->count == before)
        return tune_refuse(token, token->algorithm, "is no algorithm; ucc_info -A lists them");
    return UCC_OK;
}

ucc_status_t tutti_tune_parse(const char *variable, const char *text, bool runs_plans,
                              tutti_tune_t *tune)
{
    ucc_status_t status = UCC_OK;
    char        *copy   = strdup(text);

    *tune = (tutti_tune_t){0};
    if (!copy)
        return tutti_fail(UCC_ERR_NO_MEMORY, "no memory for %s", variable);
    for (char *rest = copy, *item; status == UCC_OK && (item = tutti_text_next(&rest, "#"));) {
        tune_token_t token = {.variable   = variable,
                              .coll_types = TUTTI_ALL_COLL_TYPES,
                              .mem_types  = UCC_MASK(UCC_MEMORY_TYPE_LAST),
                              .bytes      = {.count = 1, .high = {SIZE_MAX}},
                              .ranks      = {.count = 1, .high = {UINT32_MAX}}};
        if ((status = tune_read_token(&token, item)) == UCC_OK)
            status = tune_expand(tune, &token, runs_plans);
    }
    free(copy);
    if (status != UCC_OK)
        tutti_tune_free(tune);
    return status;
}

void tutti_tune_free(tutti_tune_t *tune)
{
    free(tune->rules);
    *tune = (tutti_tune_t){0};
}

uint64_t tutti_tune_hash(const tutti_tune_t *tune)
{
    uint64_t hash = 0;
    for (const tutti_tune_rule_t *rule = tune->rules; rule != tune->rules + tune->count; rule++) {
        const uint64_t words[] = {rule->coll_type,
                                  rule->mem_types,
                                  rule->min_bytes,
                                  rule->max_bytes,
                                  rule->min_ranks,
                                  rule->max_ranks,
                                  rule->has_score ? rule->score + 1ULL : 0,
                                  rule->choice.radix};
        for (size_t i = 0; i < sizeof(words) / sizeof(*words); i++)
            hash = tutti_hash(hash, words[i]);
        if (rule->choice.algorithm)
            hash = tutti_hash_text(hash, tutti_algorithm_name(rule->choice.algorithm));
    }
    return hash;
}
