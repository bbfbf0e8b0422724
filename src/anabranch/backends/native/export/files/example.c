/* Calls the program on inputs from the command line, and prints its outputs.
 *
 *     ./example weights.bin '[[1, 2], [3, 4]]' 0.5
 *
 * An input is a number or nested lists; `@path` reads that text from a file. Further inputs make further calls.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static const size_t element_bytes[] = {1, 1, 1, 2, 4, 8, 4, 8, sizeof(model_value), 0, 2, 2};

static void quit(const char *name, const char *problem) {
    fprintf(stderr, "%s: %s\n", name, problem);
    exit(2);
}

static int accept(char **text, const char *word) {
    *text += strspn(*text, ", \t\r\n");
    return strncmp(*text, word, strlen(word)) ? 0 : (*text += strlen(word), 1);
}

static void read_number(char **text, const model_port *port, void *to) {
    char *start = *text;
    long long whole = 0;
    errno = 0;
    if (port->type == MODEL_FLOAT32) *(float *)to = strtof(start, text);
    else if (port->type == MODEL_FLOAT64) *(double *)to = strtod(start, text);
    else if (port->type >= MODEL_FLOAT16) *(uint16_t *)to = model_to_half(port->type, strtof(start, text));
    else whole = accept(text, "True") ? 1 : accept(text, "False") ? 0 : strtoll(start, text, 10);
    if (*text == start || !strchr(", \t\r\n]", **text)) quit(port->name, "expected a number of the input's type");
    if (port->type >= MODEL_FLOAT32) return;
    long long kept = port->type == MODEL_BOOL    ? (*(uint8_t *)to = whole != 0)
                     : port->type == MODEL_UINT8 ? (*(uint8_t *)to = whole)
                     : port->type == MODEL_INT8  ? (*(int8_t *)to = whole)
                     : port->type == MODEL_INT16 ? (*(int16_t *)to = whole)
                     : port->type == MODEL_INT32 ? (*(int32_t *)to = whole)
                                                 : (*(int64_t *)to = whole);
    if (errno || kept != whole) quit(port->name, "a number does not fit the input's type");
}

static model_value read_value(char **text, const model_port *port, int lists);

/* Append the elements from one axis on. Sizes not yet seen are -1. */
static void read_elements(char **text, const model_port *port, int lists, model_value *value, int axis, size_t *count) {
    int64_t *sizes = (int64_t *)value->sizes, length = 0;
    if (axis < value->rank) {
        if (!accept(text, "[")) quit(port->name, "expected [");
        for (; !accept(text, "]"); length++) read_elements(text, port, lists, value, axis + 1, count);
        if (sizes[axis] >= 0 && sizes[axis] != length) quit(port->name, "the rows differ in length");
        sizes[axis] = length;
        return;
    }
    size_t bytes = element_bytes[value->type];
    if (!(*count & (*count - 1)) && !(value->data = realloc((void *)value->data, (2 * *count + 1) * bytes)))
        quit(port->name, "out of memory");
    char *to = (char *)value->data + bytes * (*count)++;
    if (lists) *(model_value *)to = read_value(text, port, lists - 1);
    else read_number(text, port, to);
}

static model_value read_value(char **text, const model_port *port, int lists) {
    int rank = lists ? 1 : port->rank;
    int64_t *sizes = malloc((rank + 1) * sizeof *sizes);
    if (!sizes) quit(port->name, "out of memory");
    model_value value = {lists ? MODEL_LIST : port->type, rank, sizes, NULL};
    for (int axis = 0; axis < rank; axis++) sizes[axis] = -1;
    read_elements(text, port, lists, &value, 0, &(size_t){0});
    for (int axis = 0; axis < rank; axis++) sizes[axis] += sizes[axis] < 0;
    return value;
}

static model_value read_input(char *argument, const model_port *port) {
    char *contents = NULL;
    if (*argument == '@') {
        FILE *file = fopen(argument + 1, "r");
        if (!file || getdelim(&contents, &(size_t){0}, '\0', file) < 0) quit(argument + 1, "cannot be read");
        fclose(file);
        argument = contents;
    }
    model_value value = read_value(&argument, port, port->lists);
    if (argument[strspn(argument, " \t\r\n")]) quit(port->name, "there is more text after the value");
    free(contents);
    return value;
}

static void free_value(const model_value *value) {
    for (int64_t i = 0; value->type == MODEL_LIST && i < value->sizes[0]; i++)
        free_value((const model_value *)value->data + i);
    free((void *)value->sizes);
    free((void *)value->data);
}

int main(int count, char **arguments) {
    int given = count - 2, each = MODEL_INPUTS, failed = 0;
    if (given < each || (each ? given % each : given)) {
        fprintf(stderr, "usage: %s weights.bin", arguments[0]);
        for (int i = 0; i < MODEL_INPUTS; i++) fprintf(stderr, " %s", model_input(i)->name);
        fprintf(stderr, "\nEach input is a number, nested lists such as '[[1, 2], [3, 4]]', or @file. See model.h.\n");
        return 2;
    }
    model *instance;
    if (model_open(arguments[1], &instance)) quit(arguments[0], model_message());
    arguments += 2;
    do {
        model_value inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS + 1];
        for (int i = 0; i < MODEL_INPUTS; i++) inputs[i] = read_input(*arguments++, model_input(i));
        model_status status = model_run(instance, inputs, outputs);
        if (status) printf("error %d: %s\n", status, model_message()), failed = 1;
        for (int i = 0; !status && i < MODEL_OUTPUTS; i++) {
            printf("%s = ", model_output(i)->name);
            model_print(stdout, &outputs[i]);
            putchar('\n');
        }
        for (int i = 0; i < MODEL_INPUTS; i++) free_value(&inputs[i]);
    } while (*arguments);
    model_close(instance);
    return failed;
}
