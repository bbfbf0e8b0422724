/* float16 and bfloat16, which need no support from the compiler: they are held as bits, and computed in float32.
 *
 * A struct takes no arithmetic, so none can be done on the bits by mistake. Conversions are named s_TO_FROM, and round
 * to the nearest number, or to the even one of two.
 */
#ifndef AB_HALVES_H
#define AB_HALVES_H

#include <stdint.h>

typedef struct { uint16_t bits; } f16;
typedef struct { uint16_t bits; } bf16;

static inline uint32_t ab_bits_of(float x) { return (union { float real; uint32_t bits; }){x}.bits; }
static inline float ab_float_of(uint32_t bits) { return (union { uint32_t bits; float real; }){bits}.real; }

static inline float s_f32_bf16(bf16 x) { return ab_float_of((uint32_t)x.bits << 16); }

static inline bf16 s_bf16_f32(float x) {
    uint32_t bits = ab_bits_of(x);
    return (bf16){x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16};
}

/* The bias of float32's exponent exceeds float16's by this much. The other two are magnitudes, as bits of float32. */
#define AB_F16_REBIAS (112u << 23)
#define AB_F16_LEAST_NORMAL (113u << 23)
#define AB_F16_TOO_LARGE (143u << 23)

static inline float s_f32_f16(f16 x) {
    uint32_t size = x.bits & 0x7FFF, sign = (uint32_t)(x.bits & 0x8000) << 16;
    if (size < 0x400) return ab_float_of(sign | ab_bits_of((int)size * 0x1p-24f));
    return ab_float_of(sign | ((size << 13) + (size < 0x7C00 ? AB_F16_REBIAS : 2 * AB_F16_REBIAS)));
}

/* Adding 0.5 leaves a subnormal result, already rounded, in the last bits. */
static inline f16 s_f16_f32(float x) {
    uint32_t size = ab_bits_of(x) & 0x7FFFFFFF, sign = ab_bits_of(x) >> 16 & 0x8000;
    if (size >= AB_F16_TOO_LARGE) return (f16){sign | (x != x ? 0x7E00 : 0x7C00)};
    if (size < AB_F16_LEAST_NORMAL) return (f16){sign | (ab_bits_of(ab_float_of(size) + 0.5f) - ab_bits_of(0.5f))};
    return (f16){sign | (size - AB_F16_REBIAS + 0xFFF + (size >> 13 & 1)) >> 13};
}

#endif
