/* Words, lists and numbers as people type them. */
#include "utils/text.h"

#include <limits.h>
#include <locale.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define TEXT_SPACES     " \t\r\n\v\f"
#define TEXT_NAME_BYTES 96 /* Distances look no further into a name. */

typedef struct text_unit {
    const char *names[5];
    long double factor;
} text_unit_t;

char *tutti_text_trim(char *text)
{
    text += strspn(text, TEXT_SPACES);
    size_t length = strlen(text);
    while (length && strchr(TEXT_SPACES, text[length - 1]))
        length--;
    text[length] = '\0';
    return text;
}

static char text_upper(char c)
{
    return (char)(c >= 'a' && c <= 'z' ? c - 'a' + 'A' : c);
}

void tutti_text_upper(char *text)
{
    for (; *text; text++)
        *text = text_upper(*text);
}

char *tutti_text_next(char **rest, const char *separators)
{
    for (char *item; (item = strsep(rest, separators));)
        if (*(item = tutti_text_trim(item)))
            return item;
    return NULL;
}

bool tutti_text_same(const char *a, const char *b)
{
    for (bool first = true;; a++, b++, first = false) {
        a += !first && (*a == '-' || *a == '_') && a[1];
        b += !first && (*b == '-' || *b == '_') && b[1];
        if (text_upper(*a) != text_upper(*b))
            return false;
        if (!*a)
            return true;
    }
}

bool tutti_text_selects(const char *list, const char *name)
{
    return tutti_text_selects_port(list, name, 0);
}

bool tutti_text_selects_port(const char *list, const char *card, unsigned port)
{
    list += strspn(list, TEXT_SPACES);
    const bool inverted = *list == '^';
    list += inverted;
    list += strspn(list, TEXT_SPACES);
    const bool whole = *list == '=';
    for (list += whole; *(list += strspn(list, "," TEXT_SPACES));) {
        const size_t        length = strcspn(list, ":," TEXT_SPACES);
        const unsigned long named  = list[length] == ':' ? strtoul(list + length + 1, NULL, 10) : 0;
        if (length && strncmp(list, card, length) == 0 && (!whole || !card[length]) &&
            (!port || !named || named == port))
            return !inverted;
        list += strcspn(list, "," TEXT_SPACES);
    }
    return inverted;
}

int tutti_text_find(const char *word, const char *const *words)
{
    for (int i = 0; words[i]; i++)
        if (tutti_text_same(word, words[i]))
            return i;
    return -1;
}

static uint8_t text_least(unsigned a, unsigned b)
{
    return (uint8_t)(a < b ? a : b);
}

unsigned tutti_text_distance(const char *a, const char *b)
{
    const size_t rows = strnlen(a, TEXT_NAME_BYTES), columns = strnlen(b, TEXT_NAME_BYTES);
    uint8_t      d[TEXT_NAME_BYTES + 1][TEXT_NAME_BYTES + 1]; /* Between each pair of prefixes. */

    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                d[i][j] = (uint8_t)(i + j);
                continue;
            }
            d[i][j] = text_least(text_least(d[i - 1][j], d[i][j - 1]) + 1U,
                                 d[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                d[i][j] = text_least(d[i][j], d[i - 2][j - 2] + 1U);
        }
    }
    return d[rows][columns];
}

/* Reads "inf", or a number up to `limit` and one of the units. */
static bool text_to_number(const char *text, const text_unit_t *units, long double limit,
                           long double *value)
{
    if (tutti_text_same(text, "inf")) {
        *value = limit;
        return true;
    }
    if (strspn(text, "0123456789.") == 0)
        return false;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return false;
    char             *end;
    const long double number = strtold_l(text, &end, plain);
    freelocale(plain);

    for (; end != text && units->factor != 0; units++) {
        if (tutti_text_find(end + strspn(end, TEXT_SPACES), units->names) >= 0) {
            *value = number * units->factor;
            return *value <= limit;
        }
    }
    return false;
}

bool tutti_text_to_uint(const char *text, unsigned *value)
{
    static const text_unit_t units[] = {{{""}, 1}, {{NULL}, 0}};
    long double              number;

    if (strpbrk(text, ".-") || !text_to_number(text, units, UINT_MAX, &number))
        return false;
    *value = (unsigned)number;
    return true;
}

bool tutti_text_to_bytes(const char *text, size_t *value)
{
    static const text_unit_t units[] = {{{"", "b"}, 1},
                                        {{"k", "kb", "kib"}, 0x1p10},
                                        {{"m", "mb", "mib"}, 0x1p20},
                                        {{"g", "gb", "gib"}, 0x1p30},
                                        {{"t", "tb", "tib"}, 0x1p40},
                                        {{NULL}, 0}};
    long double              number;

    /* "1.5M" is clear, but "4.096" may mean four thousand. */
    if (strchr(text, '-') || (strchr(text, '.') && !strpbrk(text, "kmgtKMGT")) ||
        !text_to_number(text, units, SIZE_MAX, &number))
        return false;
    *value = (size_t)number;
    return true;
}

bool tutti_text_to_seconds(const char *text, double *value)
{
    static const text_unit_t units[] = {
        {{"ns"}, 1e-9L},    {{"us"}, 1e-6L}, {{"ms"}, 1e-3L}, {{"", "s", "sec"}, 1},
        {{"m", "min"}, 60}, {{"h"}, 3600},   {{NULL}, 0}};
    long double number;

    if (!text_to_number(text, units, INFINITY, &number))
        return false;
    *value = (double)number;
    return true;
}
