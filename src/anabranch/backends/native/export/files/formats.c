/* Numbers as text, the way that Python's `repr` and `format` write them. */
#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

static int exponent_of(const char *scientific) { return atoi(strchr(scientific, 'e') + 1); }

/* The program may have chosen a locale whose decimal point is another character. */
static void restore_point(char *text) {
    const char *point = localeconv()->decimal_point;
    char *found = strstr(text, point);
    if (!found) return;
    *found = '.';
    memmove(found + 1, found + strlen(point), strlen(found + strlen(point)) + 1);
}

void model_shortest(char *text, double x, int is_float32) {
    int places = 0;
    if (!isfinite(x)) {
        strcpy(text, isnan(x) ? "nan" : x < 0 ? "-inf" : "inf");
        return;
    }
    do snprintf(text, MODEL_NUMBER_BYTES, "%.*e", places, x);
    while ((is_float32 ? strtof(text, NULL) : strtod(text, NULL)) != x && ++places < 17);
    int exponent = exponent_of(text);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, MODEL_NUMBER_BYTES, "%.*f", places - exponent > 1 ? places - exponent : 1, strtod(text, NULL));
    restore_point(text);
}

/* A precision without a type is like 'g', except that the fixed form has a digit after the point. */
static void with_significant_digits(char *text, double x, int digits) {
    snprintf(text, MODEL_NUMBER_BYTES, "%.*e", digits - 1, x);
    int exponent = exponent_of(text), is_fixed = exponent >= -4 && exponent < digits - 1;
    if (is_fixed) snprintf(text, MODEL_NUMBER_BYTES, "%.*f", digits - 1 - exponent, x);
    restore_point(text);
    char *end = text + strcspn(text, "e"), *last = end, *point = strchr(text, '.');
    while (point && last > point + (is_fixed ? 2 : 0) && (last[-1] == '0' || last[-1] == '.')) last--;
    memmove(last, end, strlen(end) + 1);
}

/* Write the sign, the prefix and the text, with the padding and with separators among the leading digits. */
static void lay_out(FILE *file, const number_format *f, int negative, const char *prefix, const char *text,
                    int digits) {
    const char *sign = negative ? "-" : f->sign == '+' ? "+" : f->sign == ' ' ? " " : "";
    int group = f->type && strchr("boxX", f->type) ? 4 : 3, is_grouped = f->separator && digits, padded = digits;
    int others = strlen(sign) + strlen(prefix) + strlen(text) - digits;
    if (is_grouped && f->align == '=' && !strcmp(f->fill, "0"))
        while (others + padded + (padded - 1) / group < f->width) padded++;
    int spare = f->width - others - padded - (is_grouped ? (padded - 1) / group : 0);
    int before = f->align == '>' ? spare : f->align == '^' ? spare / 2 : 0, inside = f->align == '=' ? spare : 0;
    for (int i = 0; i < before; i++) fputs(f->fill, file);
    fputs(sign, file), fputs(prefix, file);
    for (int i = 0; i < inside; i++) fputs(f->fill, file);
    for (int left = padded; left > 0; left--) {
        fputc(left > digits ? '0' : text[digits - left], file);
        if (is_grouped && left > 1 && (left - 1) % group == 0) fputc(f->separator, file);
    }
    fputs(text + digits, file);
    for (int i = before + inside; i < spare; i++) fputs(f->fill, file);
}

void model_format_real(FILE *file, double x, const number_format *f) {
    char text[MODEL_NUMBER_BYTES + 1];
    int type = tolower(f->type), precision = f->precision < 0 ? 6 : f->precision;
    double size = fabs(type == '%' ? x * 100 : x);
    if (!isfinite(size) || (!type && f->precision < 0)) {
        model_shortest(text, size, 0);
    } else if (!type) {
        with_significant_digits(text, size, precision ? precision : 1);
    } else {
        const char *plain = type == 'e' ? "%.*e" : type == 'g' ? "%.*g" : "%.*f";
        const char *alternate = type == 'e' ? "%#.*e" : type == 'g' ? "%#.*g" : "%#.*f";
        snprintf(text, MODEL_NUMBER_BYTES, f->is_alternate ? alternate : plain, precision, size);
        restore_point(text);
    }
    int is_zero = isfinite(size) && strspn(text, "0.") == strcspn(text, "e");
    int negative = signbit(x) && !isnan(x) && !(f->drops_sign_of_zero && is_zero);
    for (char *c = text; *c && type != f->type; c++) *c = *c >= 'a' ? *c - 'a' + 'A' : *c;
    if (type == '%') strcat(text, "%");
    lay_out(file, f, negative, "", text, strspn(text, "0123456789"));
}

void model_format_integer(FILE *file, i64 x, const number_format *f) {
    if (f->type && !strchr("bdoxX", f->type)) {
        model_format_real(file, x, f);
        return;
    }
    char text[65] = "", *start = text + 64;
    int base = f->type == 'b' ? 2 : f->type == 'o' ? 8 : tolower(f->type) == 'x' ? 16 : 10;
    uint64_t left = x < 0 ? -(uint64_t)x : (uint64_t)x;
    do *--start = (f->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef")[left % base];
    while (left /= base);
    lay_out(file, f, x < 0, f->is_alternate && base != 10 ? (char[]){'0', f->type, 0} : "", start, strlen(start));
}
