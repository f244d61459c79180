// How weights are stored and multiplied, in each precision.
//
// A word of weights holds those of DEPTH inputs for one output. A CPU without an instruction for
// that takes the word apart into PARTS, and each part meets one word of a row's staged inputs.
#pragma once

#include "vectors.h"

constexpr int BLOCK = 64;  // inputs

inline float from_bf16(uint16_t bits) {
    const uint32_t wide = uint32_t{bits} << 16;
    return load<float>(&wide);
}

inline uint16_t to_bf16(float value) {
    const auto wide = load<uint32_t>(&value);
    return (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties go to the even one
}

// What the formats whose sums are floats have in common.
template <class Number, int NUM_PARTS>
struct Plain {
    using Source = Number;
    using Sum = Floats;
    static constexpr int DEPTH = sizeof(Word) / sizeof(Number), PARTS = NUM_PARTS;
    static constexpr bool IS_SCALED = false;
    struct Block {
        Word words[BLOCK / DEPTH * PARTS];
    };

    static void encode(const Source* weights, Word* words) { std::memcpy(words, weights, BLOCK * sizeof(Source)); }
    static void stage(const float* inputs, Block& block) { std::memcpy(block.words, inputs, sizeof block); }
    static Sum add(Sum sum, Words weights, Word input) { return multiply_add((Floats)weights, (Floats)splat(input), sum); }
};

struct F32 : Plain<float, 1> {
    static Source narrow(float value) { return value; }
    static Words part(Words words, int) { return words; }
};

// The weights are widened, and the inputs stay float32.
struct WidenedBf16 : Plain<uint16_t, 2> {
    static Source narrow(float value) { return to_bf16(value); }
    static Words part(Words words, int index) { return index ? words & ~0xffff : words << 16; }
};

// On AMD's cores this instruction does twice the work of a float32 one in the same time.
#if defined(__AVX512BF16__) && defined(__AVX512BW__) && IS_AMD
struct Bf16 : Plain<uint16_t, 1> {
    static void stage(const float* inputs, Block& block) {
        for (int i = 0; i < BLOCK; i += 2 * LANES)
            store(block.words + i / 2, _mm512_cvtne2ps_pbh(load<Floats>(inputs + i + LANES), load<Floats>(inputs + i)));
    }
    static Words part(Words words, int) { return words; }
    static Sum add(Sum sum, Words weights, Word input) {
        return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)splat(input));
    }
};
#else
using Bf16 = WidenedBf16;
#endif

// Weights and inputs in 8 bits, each with a scale per block. A few of either are far larger than
// the rest, which one scale per row would round too coarsely.
struct Int8 {
#if defined(__AVX512VNNI__) && defined(__AVX512VL__) || defined(__AVXVNNI__)
    static constexpr int PARTS = 1, SHIFT = 128;  // the instruction wants one side unsigned
    using Input = int8_t;

    static int place(int index) { return index; }
    static Words part(Words words, int) { return words; }
    static Words add(Words sum, Words weights, Word input) {
#if defined(__AVX512BW__)
        return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)splat(input));
#else
        return (Words)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)weights, (__m256i)splat(input));
#endif
    }
#elif defined(__ARM_FEATURE_DOTPROD)
    static constexpr int PARTS = 1, SHIFT = 0;
    using Input = int8_t;

    static int place(int index) { return index; }
    static Words part(Words words, int) { return words; }
    static Words add(Words sum, Words weights, Word input) {
        return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)splat(input));
    }
#else
    static constexpr int PARTS = 2, SHIFT = 0;
    using Input = int16_t;

    static int place(int index) { return (index & ~3) | (index & 1) << 1 | (index & 2) >> 1; }  // even bytes first
    static Words part(Words words, int index) { return (Words)((index ? (Shorts)words : (Shorts)words << 8) >> 8); }
    static Words add(Words sum, Words weights, Word input) {
#if defined(__AVX512BW__)
        return sum + (Words)_mm512_madd_epi16((__m512i)weights, (__m512i)splat(input));
#elif defined(__AVX2__)
        return sum + (Words)_mm256_madd_epi16((__m256i)weights, (__m256i)splat(input));
#else
        return sum + (weights << 16 >> 16) * int16_t(input) + (weights >> 16) * (input >> 16);
#endif
    }
#endif

    using Source = uint16_t;
    using Sum = Words;
    static constexpr int DEPTH = 4;
    static constexpr bool IS_SCALED = true;
    struct Block {
        Word words[BLOCK / DEPTH * PARTS];
        float scale;
        Word start;  // of its sums, to undo the shift of the weights
    };

    // Returns the scale, in bf16.
    static uint16_t encode(const Source* weights, Word* words) {
        uint16_t largest = 0x0d80;  // 2^-100, so that a block of zeros has a scale too
        for (int i = 0; i < BLOCK; i++) largest = std::max<uint16_t>(largest, weights[i] & 0x7fff);
        const uint16_t scale = to_bf16(from_bf16(largest) / 126.9f);  // rounded down, it still gives 127
        const float inverse = 1 / from_bf16(scale);
        uint8_t bytes[BLOCK];
        for (int i = 0; i < BLOCK; i++) bytes[i] = rounded(from_bf16(weights[i]) * inverse) + SHIFT;
        std::memcpy(words, bytes, sizeof bytes);
        return scale;
    }

    static void stage(const float* inputs, Block& block) {
        Word largest = 0x0d800000, total = 0;
        for (int i = 0; i < BLOCK; i++) largest = std::max(largest, load<Word>(inputs + i) & 0x7fffffff);
        block.scale = load<float>(&largest) / 127;
        const float inverse = 1 / block.scale;
        Input numbers[BLOCK];
        for (int i = 0; i < BLOCK; i++) total += numbers[place(i)] = rounded(inputs[i] * inverse);
        std::memcpy(block.words, numbers, sizeof numbers);
        block.start = -SHIFT * total;
    }

    static int rounded(float value) { return int(value + std::copysign(0.5f, value)); }
};

// Rows of numbers, each padded to whole blocks.
struct Rows {
    const int64_t size, width;
    std::vector<float> numbers;

    Rows(int64_t count, int64_t size) : size(size), width(round_up(size, BLOCK)), numbers(count * width) {}
    float* operator[](int64_t row) { return numbers.data() + row * width; }
};
