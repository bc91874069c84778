/* Test data whose right result is known exactly, for any datatype, operation and team size.
 *
 * Every rank's input repeats one period, each from another place in it. A reduction of such inputs
 * is periodic too, so writing and checking run at the speed of memcpy and memcmp. */
#ifndef PATTERN_H
#define PATTERN_H

#include "buffer.h"

#include <stdbool.h>

enum { PATTERN_TYPES = 20, PATTERN_OPS = 5, PATTERN_REDUCED = -1 };

typedef enum { PATTERN_RAMP, PATTERN_WALKING_BIT, PATTERN_KINDS } pattern_kind_t;
typedef enum { PATTERN_INTEGER, PATTERN_REAL, PATTERN_COMPLEX } pattern_number_t;

typedef struct {
    const char      *name;
    ucc_datatype_t   datatype;
    size_t           bytes;
    pattern_number_t number;
    int              digits; /* whole numbers below 2^digits are exact; capped at 24 */
} pattern_type_t;

typedef struct {
    const char        *name;
    ucc_reduction_op_t op;
} pattern_op_t;

extern const pattern_type_t pattern_types[PATTERN_TYPES];
extern const pattern_op_t   pattern_ops[PATTERN_OPS];
extern const char *const    pattern_names[PATTERN_KINDS];

typedef struct {
    const pattern_type_t *type;
    const pattern_op_t   *op;
    int                   ranks;
    char                 *input, *reduced; /* two periods each */
} pattern_t;

/* `count` elements of a buffer that hold the input of `rank` (or PATTERN_REDUCED) from `first` on.
 */
typedef struct {
    size_t offset, count, first;
    int    rank;
} pattern_span_t;

typedef struct {
    size_t        byte; /* from the start of the buffer */
    unsigned char found, expected;
} pattern_fault_t;

/* `op` is null where the data is only moved. */
pattern_t pattern_create(pattern_kind_t kind, const pattern_type_t *type, const pattern_op_t *op,
                         int ranks);
void      pattern_destroy(pattern_t *pattern);

void pattern_write(const pattern_t *pattern, const buffer_t *buffer, pattern_span_t span);
bool pattern_check(const pattern_t *pattern, const buffer_t *buffer, pattern_span_t span,
                   pattern_fault_t *fault);

#endif
