/* What the generated interface.c tells model.c about one program. Rows and their types are as in core.h. */
#ifndef MODEL_INTERFACE_H
#define MODEL_INTERFACE_H

#include "../model.h"
#include "core.h"

/* The letter of each model_type in the description of a row. */
#define MODEL_LETTERS "?ucsilfdL-hb"

/* What one size, length or int must be. Limits with the same symbol, if it is not -1, hold one number. */
typedef struct {
    i64 low, high;
    int symbol;
} limit;

/* A parameter of the graph: an argument, or state that takes the value of the result `carried`, unless that is -1. */
typedef struct {
    model_port port;
    const limit *limits; /* One for each level of lists, then one for each size or for the int. */
    int carried;
    model_value first; /* Of state. Its tensors' data are offsets into the weights. */
} parameter;

/* A result that is returned when output `tag` is returned and equals `option`, or always if `tag` is -1. */
typedef struct {
    model_port port;
    int result, tag, option;
} output;

typedef struct {
    const parameter *parameters;
    const output *outputs;
    int parameter_count, result_count, symbol_count, constant_count;
    const i64 *constants; /* Offsets into the weights. */
    i64 weight_bytes;
    const char *heading; /* How the weights begin. */
    uint32_t checksum;   /* Their CRC-32. */
} description;

extern const description model_description;
extern const ab_program ab_entry;

/* Print what the program prints at a site; or describe its failure there, and give the status. */
model_status model_visit_site(int site, FILE *failure, const char *types, const ab_word *row);

/* Set the message of this thread, and give the status back. */
__attribute__((format(printf, 2, 3))) model_status model_fail(model_status status, const char *format, ...);

/* Check a file of weights, and get the process's copy of them. Each success needs one `model_drop_weights`. */
model_status model_take_weights(const char *path, char **weights);
void model_drop_weights(void);

/* ANABRANCH_THREADS, else the least of the cores in the affinity, the container's CPU quota and OMP_NUM_THREADS. */
int model_default_threads(void);

/* One of Python's format specifications. A letter that it leaves out is 0, and a precision is then -1. */
typedef struct {
    const char *fill;
    char align, sign, separator, type;
    int width, precision, is_alternate, drops_sign_of_zero;
} number_format;
void model_format_real(FILE *file, double x, const number_format *format);
void model_format_integer(FILE *file, i64 x, const number_format *format);

/* The fewest digits that give the number back. The room is enough for any double with a precision of 999. */
enum { MODEL_NUMBER_BYTES = 1320 };
void model_shortest(char *text, double x, int is_float32);

/* Write one value of a row: a number in this format, or without one as `model_print` does. */
void model_put(FILE *file, const char *types, const ab_word *row, int place, const number_format *format);
i64 model_tag(const char *types, const ab_word *row, int place);

/* Describe one value, pointing into the row. Lists take memory from `allocate`. Gives 1 if there is none. */
int model_view(const char *type, const ab_word *row, model_value *value, void *(*allocate)(void *, size_t), void *pool);

#endif
