/* The functions of model.h: instances, their state, and the checks of their inputs. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"
#include "thread_pool.h"

#define D model_description
enum { MAX_CALL_DEPTH = 100000 }; /* The thread's stack may end the recursion sooner. */

/* Memory for the items of lists among the outputs. */
typedef struct parcel {
    struct parcel *next;
    model_value items[];
} parcel;

struct model {
    char *weights;
    void **constants, **caches;
    ab_word *state;   /* A row of inputs, in which the arguments stay zero. */
    ab_word *results; /* Of the last call. */
    parcel *parcels;
    uint64_t seed;
};

static _Atomic int has_threads;
static _Thread_local char message[1024];
static const char *const status_names[] = {
    "",          "IndexError",     "ZeroDivisionError", "OverflowError", "ValueError", "TypeError", "RuntimeError",
    "Exception", "RecursionError", "InputError",        "LoadError"};
static const char *const type_names[] = {"bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64",
                                         "list", "none", "float16", "bfloat16"};

model_status model_fail(model_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int used = snprintf(message, sizeof message, "%s: ", status_names[status]);
    vsnprintf(message + used, sizeof message - used, format, arguments);
    va_end(arguments);
    return status;
}

static model_status out_of_memory(void) { return model_fail(MODEL_RUNTIME_ERROR, "can't allocate memory"); }

const char *model_message(void) { return message; }
const model_port *model_input(int index) {
    return index >= 0 && index < MODEL_INPUTS ? &D.parameters[index].port : NULL;
}
const model_port *model_output(int index) {
    return index >= 0 && index < MODEL_OUTPUTS ? &D.outputs[index].port : NULL;
}
void model_seed(model *instance, uint64_t seed) { instance->seed = seed; }
void model_set_threads(int count) { ab_set_threads(count), has_threads = 1; }

/* ---- Rows ---- */

static ab_word *new_row(const char *types) { return calloc(ab_row_words(types) + 1, sizeof(ab_word)); }

static void free_row(ab_heap *heap, const char *types, ab_word *row) {
    if (row && heap) ab_release_row(heap, types, row);
    free(row);
}

static ab_word *find(const char **types, ab_word *row, int place) {
    for (; place > 0; place--, *types = ab_next_type(*types)) row += ab_type_words(*types);
    return row;
}

static i64 bytes_of(const char *type, const ab_word *row) {
    i64 bytes = ab_itemsize(*type);
    for (int axis = 0; axis < type[1] - '0'; axis++) bytes = ab_times(bytes, row[2 + axis].i64);
    return bytes;
}

/* Whether the value has the structure that `port` describes, inside `lists` more levels of lists. */
static model_status check_structure(const model_port *port, int lists, const model_value *value) {
    int rank = lists ? 1 : port->rank;
    i64 bytes = lists ? (i64)sizeof *value : ab_itemsize(MODEL_LETTERS[port->type]), alignment = lists ? 8 : bytes;
    if (value->type != (lists ? MODEL_LIST : port->type))
        return model_fail(MODEL_INPUT_ERROR, "%s must be of type %s", port->name,
                          lists ? "list" : type_names[port->type]);
    if (value->rank != rank)
        return model_fail(MODEL_INPUT_ERROR, "%s has rank %d, not rank %d", port->name, value->rank, rank);
    for (int axis = 0; axis < rank; axis++)
        if (!value->sizes || value->sizes[axis] < 0 || (bytes = ab_times(bytes, value->sizes[axis])) == INT64_MAX)
            return model_fail(MODEL_INPUT_ERROR, "%s has no valid size in dimension %d", port->name, axis);
    if (bytes && (!value->data || (uintptr_t)value->data % alignment))
        return model_fail(MODEL_INPUT_ERROR, "%s has no data, or data that is not aligned for its type", port->name);
    model_status status = MODEL_OK;
    for (i64 i = 0; lists && !status && i < value->sizes[0]; i++)
        status = check_structure(port, lists - 1, (const model_value *)value->data + i);
    return status;
}

/* Fill zeroed words with a value whose tensors lie `base` bytes further on. They point into it. */
static int read_value(ab_context *cx, const char *type, const model_value *value, uintptr_t base, ab_word *row) {
    static ab_word nothing;
    if (value->type == MODEL_NONE) return 0;
    if (value->type == MODEL_LIST) {
        int width = ab_type_words(++type);
        if (ab_list_new(cx, (ab_block **)&row->p, width, ab_type_owns(type), value->sizes[0])) return 1;
        for (ab_block *list = row->p; list->length < value->sizes[0];) {
            ab_word *item = memset(list->words + list->length * width, 0, width * sizeof *item);
            if (read_value(cx, type, (const model_value *)value->data + list->length++, base, item)) return 1;
        }
        return 0;
    }
    void *data = (void *)(base + (uintptr_t)value->data);
    if (!value->rank) memcpy(row, data, ab_itemsize(MODEL_LETTERS[value->type]));
    else row[1].p = data ? data : &nothing;
    for (int axis = 0; axis < value->rank; axis++) row[2 + axis].i64 = value->sizes[axis];
    return 0;
}

typedef struct {
    i64 value;
    const char *from; /* The input that set it, or NULL. */
} symbol;

static model_status check_limit(const char *name, const char *what, i64 found, const limit *l, symbol *symbols) {
    symbol *shared = l->symbol < 0 ? NULL : symbols + l->symbol;
    if (found < l->low || found > l->high)
        return model_fail(MODEL_INPUT_ERROR, "%s has the %s %lld, but it must be %s%lld", name, what, (long long)found,
                          l->low == l->high ? "" : "at least ", (long long)l->low);
    if (shared && shared->from && shared->value != found)
        return model_fail(MODEL_INPUT_ERROR, "%s has the %s %lld, but it must be %lld to go with %s", name, what,
                          (long long)found, (long long)shared->value, shared->from);
    if (shared && !shared->from) *shared = (symbol){found, name};
    return MODEL_OK;
}

static model_status check_sizes(const char *name, const char *type, const ab_word *row, const limit *l,
                                symbol *symbols) {
    model_status status = MODEL_OK;
    if (*type == 'I') return check_limit(name, "value", row->i64, l, symbols);
    if (*type == 'L' && row->p) {
        const ab_block *list = row->p;
        status = check_limit(name, "length", list->length, l, symbols);
        for (i64 i = 0; !status && i < list->length; i++)
            status = check_sizes(name, type + 1, list->words + i * list->width, l + 1, symbols);
    } else if (*type != 'L' && ab_type_owns(type) && row[1].p) {
        for (int axis = 0; !status && axis < type[1] - '0'; axis++)
            status = check_limit(name, "size", row[2 + axis].i64, l + axis, symbols);
    }
    return status;
}

/* Copy every tensor that still points into an input or the old state, which may be gone after the call. */
static int take_copies(ab_context *cx, const char *type, ab_word *row) {
    ab_block *list = *type == 'L' ? row->p : NULL;
    for (i64 i = 0; list && list->owning && i < list->length; i++)
        if (take_copies(cx, type + 1, list->words + i * list->width)) return 1;
    if (*type == 'L' || !ab_type_owns(type) || row->p || !row[1].p) return 0;
    void *copy = ab_writable(cx, (ab_block **)&row->p, row[1].p, bytes_of(type, row));
    if (copy) row[1].p = copy;
    return !copy;
}

/* Make a row of results last, and give the state its new values from it: all, or those that are flagged. */
static int carry(ab_context *cx, model *instance, ab_word *results, const char *flags) {
    const char *type = ab_entry.results;
    for (ab_word *row = results; *type; row += ab_type_words(type), type = ab_next_type(type))
        if (take_copies(cx, type, row)) return 1;
    type = ab_entry.inputs;
    ab_word *state = instance->state;
    for (int place = 0; *type; place++, state += ab_type_words(type), type = ab_next_type(type)) {
        int result = D.parameters[place].carried;
        if (result < 0 || (flags && !flags[result])) continue;
        const char *same_type = ab_entry.results;
        ab_word *next = find(&same_type, results, result);
        if (ab_type_owns(type)) ab_retain(next->p), ab_release(cx->heap, state->p);
        memcpy(state, next, ab_type_words(type) * sizeof *state);
    }
    return 0;
}

/* ---- Instances ---- */

model_status model_open(const char *weights, model **made) {
    if (!made) return model_fail(MODEL_INPUT_ERROR, "there is no place for the instance");
    model *instance = *made = weights ? calloc(1, sizeof *instance) : NULL;
    if (!instance) return weights ? out_of_memory() : model_fail(MODEL_LOAD_ERROR, "the path of the weights is NULL");
    instance->constants = calloc(D.constant_count + 1, sizeof(void *));
    instance->caches = calloc(ab_entry.caches + 1, sizeof(void *));
    instance->state = new_row(ab_entry.inputs);
    ab_context cx;
    ab_run run = {0};
    int ready = instance->constants && instance->caches && instance->state && !ab_enter(&cx, &run, NULL);
    model_status status = ready ? model_take_weights(weights, &instance->weights) : out_of_memory();
    for (int i = 0; !status && i < D.constant_count; i++) instance->constants[i] = instance->weights + D.constants[i];
    if (!has_threads) model_set_threads(model_default_threads());
    for (int place = MODEL_INPUTS; !status && place < D.parameter_count; place++) {
        const char *type = ab_entry.inputs;
        ab_word *row = find(&type, instance->state, place);
        if (read_value(&cx, type, &D.parameters[place].first, (uintptr_t)instance->weights, row))
            status = out_of_memory();
    }
    if (status) model_close(instance), *made = NULL;
    return status;
}

static void forget_outputs(model *instance) {
    free_row(ab_own_heap(), ab_entry.results, instance->results);
    instance->results = NULL;
    for (parcel *old; (old = instance->parcels); free(old)) instance->parcels = old->next;
}

void model_close(model *instance) {
    if (!instance) return;
    forget_outputs(instance);
    free_row(ab_own_heap(), ab_entry.inputs, instance->state);
    if (instance->caches) ab_free_caches(instance->caches, ab_entry.caches);
    if (instance->weights) model_drop_weights();
    free(instance->caches), free(instance->constants), free(instance);
    ab_trim();
}

/* ---- Calls ---- */

static int print_hook(ab_context *cx, int site, const char *types, const ab_word *row, const char *gives,
                      ab_word *results) {
    (void)cx, (void)gives, (void)results;
    return model_visit_site(site, NULL, types, row);
}

static int seed_hook(ab_context *cx, uint64_t *seed) {
    *seed = ((model *)cx->run->host)->seed += 0x9E3779B97F4A7C15u;
    return 0;
}

static model_status explain(const ab_error *error) {
    if (error->kind != AB_SITE_ERROR) return model_fail((model_status)error->kind, "%s", error->message);
    FILE *text = fmemopen(message, sizeof message - 1, "w");
    if (!text) return out_of_memory();
    model_status status = model_visit_site(error->site, text, error->types, error->row->words);
    fclose(text);
    return status;
}

static model_status read_inputs(ab_context *cx, const model *instance, const model_value *inputs, ab_word *row) {
    symbol symbols[D.symbol_count + 1];
    memset(symbols, 0, sizeof symbols);
    model_status status = MODEL_OK;
    const char *type = ab_entry.inputs;
    for (int place = 0, at = 0; *type && !status; place++, at += ab_type_words(type), type = ab_next_type(type)) {
        const parameter *p = &D.parameters[place];
        if (place >= MODEL_INPUTS && ab_type_owns(type) && !instance->state[at + (*type != 'L')].p) {
            /* Undefined state may still be read, so it takes its first value, which is defined in that case. */
            if (read_value(cx, type, &p->first, (uintptr_t)instance->weights, row + at)) status = out_of_memory();
        } else if (place >= MODEL_INPUTS) {
            memcpy(row + at, instance->state + at, ab_type_words(type) * sizeof *row);
            if (*type == 'L') ab_retain(row[at].p);
            else if (ab_type_owns(type)) row[at].p = NULL; /* Tensors are only lent. */
        } else if (!(status = check_structure(&p->port, p->port.lists, inputs + place))) {
            if (read_value(cx, type, inputs + place, 0, row + at)) status = out_of_memory();
        }
        if (!status) status = check_sizes(p->port.name, type, row + at, p->limits, symbols);
    }
    if (status) ab_release_row(cx->heap, ab_entry.inputs, row);
    return status;
}

static void *new_parcel(void *owner, size_t bytes) {
    model *instance = owner;
    parcel *made = malloc(sizeof *made + bytes);
    if (!made) return NULL;
    made->next = instance->parcels, instance->parcels = made;
    return made->items;
}

/* Take over the results. Those of the call before go only once nothing points into them. */
static int give_outputs(ab_context *cx, model *instance, ab_word *results, model_value *outputs) {
    int failed = carry(cx, instance, results, NULL);
    forget_outputs(instance);
    instance->results = results;
    for (int i = 0; i < MODEL_OUTPUTS && !failed; i++) {
        const output *o = &D.outputs[i];
        const char *type = ab_entry.results;
        const ab_word *row = find(&type, results, o->result);
        if (o->tag < 0 || (outputs[o->tag].type == MODEL_INT64 && *(const i64 *)outputs[o->tag].data == o->option))
            failed = model_view(type, row, outputs + i, new_parcel, instance);
        else outputs[i] = (model_value){MODEL_NONE, 0, NULL, NULL};
    }
    return failed;
}

static model_status call(model *instance, const model_value *inputs, model_value *outputs) {
    char stored[D.result_count + 1];
    memset(stored, 0, sizeof stored);
    ab_context cx;
    ab_run run = {.call = print_hook, .seed = seed_hook, .host = instance, .constants = instance->constants,
                  .caches = instance->caches, .max_depth = MAX_CALL_DEPTH, .stores = new_row(ab_entry.results),
                  .stored = stored};
    ab_word *row = new_row(ab_entry.inputs), *results = new_row(ab_entry.results);
    int ready = !ab_enter(&cx, &run, NULL) && row && results && run.stores;
    model_status status = ready ? read_inputs(&cx, instance, inputs, row) : out_of_memory();
    if (!status && ab_entry.main(&cx, row, results)) {
        status = explain(&cx.error);
        ab_clear_error(&cx);
        if (carry(&cx, instance, run.stores, stored)) status = out_of_memory();
    } else if (!status) {
        if (give_outputs(&cx, instance, results, outputs)) status = out_of_memory();
        results = NULL;
    }
    free_row(cx.heap, ab_entry.results, results);
    free_row(cx.heap, ab_entry.results, run.stores);
    free(row);
    ab_trim();
    return status;
}

model_status model_run(model *instance, const model_value *inputs, model_value *outputs) {
    int given = instance && (inputs || !MODEL_INPUTS) && (outputs || !MODEL_OUTPUTS);
    model_status status = given ? call(instance, inputs, outputs)
                                : model_fail(MODEL_INPUT_ERROR, "the instance, the inputs or the outputs are NULL");
    for (int i = 0; status && outputs && i < MODEL_OUTPUTS; i++) outputs[i] = (model_value){MODEL_NONE, 0, NULL, NULL};
    return status;
}
