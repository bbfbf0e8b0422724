/* From rows to values, and from values to text. */
#include <string.h>

#include "interface.h"

static model_type element_type(const char *type) {
    if (*type == 'I' || *type == 'F' || *type == 'B')
        return *type == 'I' ? MODEL_INT64 : *type == 'F' ? MODEL_FLOAT64 : MODEL_BOOL;
    return (model_type)(strchr(MODEL_LETTERS, *type) - (const char *)MODEL_LETTERS);
}

uint16_t model_to_half(model_type type, float x) {
    return type == MODEL_FLOAT16 ? s_f16_f32(x).bits : s_bf16_f32(x).bits;
}

float model_from_half(model_type type, uint16_t bits) {
    return type == MODEL_FLOAT16 ? s_f32_f16((f16){bits}) : s_f32_bf16((bf16){bits});
}

int model_view(const char *type, const ab_word *row, model_value *value, void *(*allocate)(void *, size_t),
               void *pool) {
    *value = (model_value){MODEL_NONE, 0, NULL, NULL};
    if (*type != 'L') {
        if (!ab_type_owns(type)) *value = (model_value){element_type(type), 0, NULL, row};
        else if (row[1].p) *value = (model_value){element_type(type), type[1] - '0', &row[2].i64, row[1].p};
        return 0;
    }
    const ab_block *list = row->p;
    if (!list) return 0;
    model_value *items = allocate(pool, list->length * sizeof *items);
    if (!items) return 1;
    *value = (model_value){MODEL_LIST, 1, &list->length, items};
    for (i64 i = 0; i < list->length; i++)
        if (model_view(type + 1, list->words + i * list->width, items + i, allocate, pool)) return 1;
    return 0;
}

static i64 integer_at(const model_value *value, i64 at) {
    switch (value->type) {
    case MODEL_INT64: return ((const i64 *)value->data)[at];
    case MODEL_INT32: return ((const i32 *)value->data)[at];
    case MODEL_INT16: return ((const i16 *)value->data)[at];
    case MODEL_INT8: return ((const i8 *)value->data)[at];
    default: return ((const u8 *)value->data)[at];
    }
}

static double real_at(const model_value *value, i64 at) {
    if (value->type >= MODEL_FLOAT16) return model_from_half(value->type, ((const uint16_t *)value->data)[at]);
    if (value->type == MODEL_FLOAT32) return ((const f32 *)value->data)[at];
    return value->type == MODEL_FLOAT64 ? ((const f64 *)value->data)[at] : (double)integer_at(value, at);
}

static void put_real(FILE *file, double x, int is_float32) {
    char text[MODEL_NUMBER_BYTES];
    model_shortest(text, x, is_float32);
    fputs(text, file);
}

static void put_elements(FILE *file, const model_value *value, int axis, i64 *at) {
    if (axis < value->rank) {
        fputc('[', file);
        for (i64 i = 0; i < value->sizes[axis]; i++)
            fputs(i ? ", " : "", file), put_elements(file, value, axis + 1, at);
        fputc(']', file);
        return;
    }
    if (value->type == MODEL_NONE) fputs("None", file);
    else if (value->type == MODEL_LIST) model_print(file, (const model_value *)value->data + *at);
    else if (value->type == MODEL_BOOL) fputs(integer_at(value, *at) ? "True" : "False", file);
    else if (value->type < MODEL_FLOAT32) fprintf(file, "%lld", (long long)integer_at(value, *at));
    else put_real(file, real_at(value, *at), value->type != MODEL_FLOAT64);
    ++*at;
}

void model_print(FILE *file, const model_value *value) { put_elements(file, value, 0, &(i64){0}); }

static void put_one(FILE *file, const char *type, const ab_word *row, const number_format *format) {
    const ab_block *list = *type == 'L' ? row->p : NULL;
    if (list) {
        fputc('[', file);
        for (i64 i = 0; i < list->length; i++)
            fputs(i ? ", " : "", file), put_one(file, type + 1, list->words + i * list->width, NULL);
        fputc(']', file);
        return;
    }
    model_value value;
    model_view(type, row, &value, NULL, NULL);
    if (!format) model_print(file, &value);
    else if (value.type < MODEL_FLOAT32) model_format_integer(file, integer_at(&value, 0), format);
    else model_format_real(file, real_at(&value, 0), format);
}

static const ab_word *find(const char **types, const ab_word *row, int place) {
    for (; place > 0; place--, *types = ab_next_type(*types)) row += ab_type_words(*types);
    return row;
}

void model_put(FILE *file, const char *types, const ab_word *row, int place, const number_format *format) {
    row = find(&types, row, place);
    put_one(file, types, row, format);
}

i64 model_tag(const char *types, const ab_word *row, int place) { return find(&types, row, place)->i64; }
