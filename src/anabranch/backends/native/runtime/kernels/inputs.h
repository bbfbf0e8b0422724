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

typedef struct {
    ab_span *spans; /* Those that may be written come first. */
    i64 written, count, room;
    i64 *firsts; /* For each written input, its first span. */
} ab_inputs;

/* What a site does. `first` counts through the written inputs: it is the one whose first tensor has the handle 0. */
enum { AB_PYTHON, AB_LOAD, AB_SNAPSHOT, AB_OVERWRITE };
typedef struct {
    i32 op, first, combine;
} ab_site;

/* Carry out a site that is not Python's. The other parameters are those of `ab_run.call`. */
int ab_access(ab_context *cx, const ab_site *site, const ab_inputs *inputs, const char *types, const ab_word *row,
              const char *gives, ab_word *results);
/* Whether a span that may be written overlaps any other. */
int ab_inputs_overlap(const ab_inputs *inputs);

#endif
