// How weights are stored and multiplied as floats. integer_formats.h has the other formats.
//
// A word of weights holds those of DEPTH inputs for one output. A CPU without an instruction for
// that takes the word apart into PARTS, and each part meets one word of a row's staged inputs.
// Weights are encoded, and inputs staged, in spans of SPAN inputs.
#pragma once

#include "vectors.h"

constexpr int BLOCK = 64;  // numbers, to which rows are padded. It is a multiple of every SPAN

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
    static constexpr int SPAN = BLOCK, DEPTH = sizeof(Word) / sizeof(Number), PARTS = NUM_PARTS;
    static constexpr bool IS_SCALED = false;
    struct Span {
        Word words[SPAN / DEPTH * PARTS];
    };

    static void stage(const float* inputs, Span& span) { std::memcpy(span.words, inputs, sizeof span); }
    static Sum add(Sum sum, Words weights, Words input) { return multiply_add((Floats)weights, (Floats)input, sum); }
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
    static void stage(const float* inputs, Span& span) {
        for (int i = 0; i < SPAN; i += 2 * LANES)
            store(span.words + i / 2, _mm512_cvtne2ps_pbh(load<Floats>(inputs + i + LANES), load<Floats>(inputs + i)));
    }
    static Words part(Words words, int) { return words; }
    static Sum add(Sum sum, Words weights, Words input) {
        return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)input);
    }
};
#else
using Bf16 = WidenedBf16;
#endif

// Rows of numbers, each padded to whole blocks.
struct Rows {
    const int64_t size, width;
    std::vector<float> numbers;

    Rows(int64_t count, int64_t size) : size(size), width(round_up(size, BLOCK)), numbers(count * width) {}
    float* operator[](int64_t row) { return numbers.data() + row * width; }
};
