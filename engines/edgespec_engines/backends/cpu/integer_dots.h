// Each CPU's instructions for products of small integers. Every lane gets the sum of its own products.
#pragma once

#include "vectors.h"

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
using X86Integers = __m512i;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
using X86Integers = __m256i;
#endif

#if defined(__AVX512VNNI__) && defined(__AVX512VL__) || defined(__AVXVNNI__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

// Without VNNI it takes a product and a sum. Given those apart, compilers take many products first,
// and then have no registers left for the sums.
#define MULTIPLY_THEN_ADD(multiply, add, sum, weights, inputs) \
    Words products;                                            \
    asm volatile(multiply " %3, %2, %1\n" add " %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(inputs))

// A lane of each side holds two signed numbers of 16 bits.
inline Words add_pairs(Words sum, Words weights, Words inputs) {
#if HAS_VNNI
    return (Words)X86(dpwssd_epi32)((X86Integers)sum, (X86Integers)weights, (X86Integers)inputs);
#elif defined(__AVX2__)
    MULTIPLY_THEN_ADD("vpmaddwd", "vpaddd", sum, weights, inputs);
    return sum;
#else
    return sum + (weights << 16 >> 16) * (inputs << 16 >> 16) + (weights >> 16) * (inputs >> 16);
#endif
}

// A lane of each side holds four bytes. The inputs are signed, and on x86 the weights are not.
#if HAS_VNNI
#define HAS_QUADS 1
inline Words add_quads(Words sum, Words weights, Words inputs) {
    return (Words)X86(dpbusd_epi32)((X86Integers)sum, (X86Integers)weights, (X86Integers)inputs);
}
#elif defined(__ARM_FEATURE_DOTPROD)
#define HAS_QUADS 1
inline Words add_quads(Words sum, Words weights, Words inputs) {
    return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}
#else
#define HAS_QUADS 0
#endif

// The same for weights below 16, with two sums of 16 bits in each lane.
inline Words add_small_quads(Words sum, Words weights, Words inputs) {
#if defined(__AVX2__)
    MULTIPLY_THEN_ADD("vpmaddubsw", "vpaddw", sum, weights, inputs);
    return sum;
#else
    return (Words)((Shorts)sum + ((Shorts)weights & 0xff) * ((Shorts)inputs << 8 >> 8) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8));
#endif
}

// Joins those two sums.
inline Words join_halves(Words sums) {
#if defined(__AVX2__)
    return (Words)X86(madd_epi16)((X86Integers)sums, (X86Integers)splat(0x10001));
#else
    return (sums << 16 >> 16) + (sums >> 16);
#endif
}
