/* The memory of the inputs of a run, for a program that writes to it. */
#ifndef AB_INPUTS_H
#define AB_INPUTS_H

#include "core.h"

enum { AB_MAX_RANK = 32 };

/* One row-major tensor. */
typedef struct {
    char *data;
    i64 bytes;
    void *object;
    int is_changed;
} ab_span;

/* What a site does. `first` counts through the written inputs: it is the one whose first tensor has the handle 0. */
enum { AB_PYTHON, AB_LOAD, AB_SNAPSHOT, AB_OVERWRITE };
typedef struct {
    i32 op, first, combine;
} ab_site;

/* The `host` of a run that writes to its inputs begins with this. */
typedef struct {
    ab_span *spans; /* Those that may be written come first. */
    i64 written, count, room;
    i64 *firsts; /* For each written input, its first span. */
    const ab_site *sites;
} ab_inputs;

/* Carry out a site that is not Python's. The other parameters are those of `ab_run.call`. */
int ab_access(ab_context *cx, const ab_site *site, const ab_inputs *inputs, const char *types, const ab_word *row,
              const char *gives, ab_word *results);
/* Whether a span that may be written overlaps any other. */
int ab_inputs_overlap(const ab_inputs *inputs);

/* `ab_run.call` for a `load` or an `overwrite`. Loops over single elements spend their time here, so what they need is
 * inlined, where the compiler folds the tests of the types. */
static inline __attribute__((always_inline)) int ab_input(ab_context *cx, int site, const char *types,
                                                          const ab_word *row, const char *gives, ab_word *results) {
    const ab_inputs *inputs = cx->run->host;
    i64 number = inputs->firsts[inputs->sites[site].first] + row[0].i64;
    char dtype = *gives ? *gives : types[1];
    int item = dtype == 'f' || dtype == 'i' ? 4 : dtype == 'd' || dtype == 'l' ? 8 : ab_itemsize(dtype);
    if (row[0].i64 < 0 || number >= inputs->written) return cx->run->call(cx, site, types, row, gives, results);
    ab_span *input = inputs->spans + number;
    if (*gives) {
        i64 bytes = item;
        for (int axis = 0; axis < gives[1] - '0'; axis++) bytes *= results[2 + axis].i64 = row[1 + axis].i64;
        if (gives[1] != '0' && bytes && bytes == input->bytes) return results[1].p = input->data, 0;
    } else if (types[2] == '0' && types[3] == 'I' && !inputs->sites[site].combine &&
               (uint64_t)row[2].i64 < (uint64_t)input->bytes / item) {
        __builtin_memcpy(input->data + row[2].i64 * item, row + 1, item);
        return input->is_changed = 1, 0;
    }
    return cx->run->call(cx, site, types, row, gives, results);
}

#endif
