/* Words, lists and numbers as people type them. Nothing here depends on the locale. */
#ifndef TUTTI_UTILS_TEXT_H
#define TUTTI_UTILS_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/* Cuts the spaces off both ends, in place. */
char *tutti_text_trim(char *text);
void  tutti_text_upper(char *text);

/* Cuts the next item off `*rest` and trims it. Skips empty items, and ends with NULL. */
char *tutti_text_next(char **rest, const char *separators);

/* Equal but for letter case, '-' and '_'. */
bool tutti_text_same(const char *a, const char *b);

/* The word's index in a list that ends with NULL, or -1. */
int tutti_text_find(const char *word, const char *const *words);

/* Whether a list in NCCL_SOCKET_IFNAME's syntax selects the name. It holds beginnings of names with
 * commas between, or after "=" whole names. A leading "^" inverts it. */
bool tutti_text_selects(const char *list, const char *name);
/* The same for NCCL_IB_HCA, where an entry may end with ":PORT". `port` is 0 for any. */
bool tutti_text_selects_port(const char *list, const char *card, unsigned port);

/* How many slips of the hand lie between two names: letters added, lost, changed or swapped. */
unsigned tutti_text_distance(const char *a, const char *b);

/* Each takes "inf" for its type's largest value, and fails on anything but one whole number. */
bool tutti_text_to_uint(const char *text, unsigned *value);
bool tutti_text_to_bytes(const char *text, size_t *value);
bool tutti_text_to_seconds(const char *text, double *value);

#endif
