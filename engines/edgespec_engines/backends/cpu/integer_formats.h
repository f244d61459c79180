// The formats in which weights and inputs are integers, each with a scale per span. A few of either
// are far larger than the rest, which one scale per row would round too coarsely.
//
// A span's sum is exact, and no span has inputs of two rows.
#pragma once

#include "formats.h"
#include "integer_dots.h"

constexpr float TINY = 0x1p-50f;  // stands in for the size of a span of zeros, so that it has a scale too

inline int rounded(float value) { return int(value + std::copysign(0.5f, value)); }

template <int COUNT>
float largest_size(const float* numbers) {
    Word largest = 0;  // without their signs, floats are in the order of their bits
    for (int i = 0; i < COUNT; i++) largest = std::max(largest, load<Word>(numbers + i) & 0x7fffffff);
    return std::max(load<float>(&largest), TINY);
}

template <int NUM_INPUTS, int WEIGHT_BITS, class Input>
struct Scaled {
    using Source = uint16_t;
    using Sum = Words;
    static constexpr int SPAN = NUM_INPUTS, DEPTH = 32 / WEIGHT_BITS, PARTS = DEPTH * sizeof(Input) / sizeof(Word);
    static constexpr bool IS_SCALED = true;
    struct Span {
        Word words[SPAN / DEPTH * PARTS];
        float scale;
        Word start;  // of its sums, to undo any shift of the weights
    };

    static Words total(Words sum) { return sum; }

protected:
    // Returns the sum of the integers.
    static Word stage_at_scale(const float* inputs, float scale, Span& span) {
        const float inverse = 1 / (span.scale = scale);
        Input numbers[SPAN];
        Word total = 0;
        for (int i = 0; i < SPAN; i++) total += numbers[i] = rounded(inputs[i] * inverse);
        std::memcpy(span.words, numbers, sizeof numbers);
        span.start = 0;
        return total;
    }
};

// bf16 weights as integers of 16 bits, of which x86 multiplies twice as many at once as floats. The
// scale is a power of two, so nearly all stay exact, and the others lose under 2^-15 of the largest.
//
// Both scales go by the span's Euclidean length, since the product of those bounds the sum.
struct Int16 : Scaled<64, 16, int16_t> {
    static constexpr float MAX_LENGTH = 32000;  // of the inputs. The weights' is twice that, so the sum is below 2^31

    static Words part(Words words, int) { return words; }
    static Sum add(Sum sum, Words weights, Words input) { return add_pairs(sum, weights, input); }

    // Returns the scale, in bf16.
    static uint16_t encode(const float* weights, Word* words) {
        const float least = std::max(largest_size<SPAN>(weights), std::sqrt(sum_of_squares(weights, SPAN)) / 2) / MAX_LENGTH;
        const uint16_t scale = std::isfinite(least) ? (load<uint32_t>(&least) + 0x7fffff) >> 23 << 7 : to_bf16(NAN);  // rounded up
        const float inverse = 1 / from_bf16(scale);
        int16_t numbers[SPAN];
        for (int i = 0; i < SPAN; i++) numbers[i] = rounded(weights[i] * inverse);
        std::memcpy(words, numbers, sizeof numbers);
        return scale;
    }

    static void stage(const float* inputs, Span& span) {
        stage_at_scale(inputs, (std::sqrt(sum_of_squares(inputs, SPAN)) + TINY) / MAX_LENGTH, span);
    }
};

// Without an instruction for four bytes, the even bytes and the odd ones are widened in turn. The even ones
// then hold a word's first two weights.
struct Int8 : Scaled<64, 8, std::conditional_t<HAS_QUADS, int8_t, int16_t>> {
    static constexpr int SHIFT = HAS_VNNI ? 128 : 0;

#if HAS_QUADS
    static int place(int index) { return index; }
    static Words part(Words words, int) { return words; }
    static Sum add(Sum sum, Words weights, Words input) { return add_quads(sum, weights, input); }
#else
    static int place(int index) { return (index & ~3) | (index & 1) << 1 | (index & 2) >> 1; }
    static Words part(Words words, int index) { return (Words)((index ? (Shorts)words : (Shorts)words << 8) >> 8); }
    static Sum add(Sum sum, Words weights, Words input) { return add_pairs(sum, weights, input); }
#endif

    static uint16_t encode(const float* weights, Word* words) {
        const uint16_t scale = to_bf16(largest_size<SPAN>(weights) / 126.9f);  // rounded down, it still gives 127
        const float inverse = 1 / from_bf16(scale);
        uint8_t bytes[SPAN];
        for (int i = 0; i < SPAN; i++) bytes[i] = rounded(weights[place(i)] * inverse) + SHIFT;
        std::memcpy(words, bytes, sizeof bytes);
        return scale;
    }

    static void stage(const float* inputs, Span& span) {
        span.start = -SHIFT * stage_at_scale(inputs, largest_size<SPAN>(inputs) / 127, span);
    }
};

// Weights from -8 to 7, stored from 0 to 15, against inputs in 8 bits. The low halves of a word's
// bytes hold its first four weights.
struct Int4 : Scaled<32, 4, int8_t> {
    static constexpr int SHIFT = 8;

    static Words part(Words words, int index) { return (index ? words >> 4 : words) & 0x0f0f0f0f; }

#if HAS_QUADS
    static Word start_at(Word value) { return value; }
    static Sum add(Sum sum, Words weights, Words input) { return add_quads(sum, weights, input); }
#else
    // Each of a lane's two sums has 16 products and half of the start, so it stays within 16 * 15 * 127.
    static Word start_at(Word value) { return uint16_t(value / 2) * 0x10001u; }
    static Sum add(Sum sum, Words weights, Words input) { return add_small_quads(sum, weights, input); }
    static Words total(Words sum) { return join_halves(sum); }
#endif

    // The largest weight becomes -8, and stays exact. Scales of least squares make no better a model.
    static uint16_t encode(const float* weights, Word* words) {
        const float size = largest_size<SPAN>(weights);
        const uint16_t scale = to_bf16(size / (std::count(weights, weights + SPAN, size) ? -8 : 8));
        const float inverse = 1 / from_bf16(scale);
        uint8_t levels[SPAN], bytes[SPAN / 2];
        for (int i = 0; i < SPAN; i++) levels[i] = std::min(rounded(weights[i] * inverse), 7) + SHIFT;
        for (int i = 0; i < SPAN / 2; i++) bytes[i] = levels[i + (i & ~3)] | levels[i + (i & ~3) + 4] << 4;
        std::memcpy(words, bytes, sizeof bytes);
        return scale;
    }

    static void stage(const float* inputs, Span& span) {
        span.start = start_at(-SHIFT * stage_at_scale(inputs, largest_size<SPAN>(inputs) / 127, span));
    }
};

// The quickest way to multiply by bf16 weights.
#if defined(__AVX2__)
using QuickBf16 = std::conditional_t<std::is_same_v<Bf16, WidenedBf16>, Int16, Bf16>;
#else
using QuickBf16 = Bf16;
#endif
