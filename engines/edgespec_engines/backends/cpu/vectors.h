// The widest vectors of the CPU that this is compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A tile of a product keeps two sums per row in registers, and needs four more registers.
#if defined(__AVX512BW__)
constexpr int LANES = 16, TILE_ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 6;
#elif defined(__aarch64__)
constexpr int LANES = 4, TILE_ROWS = 12;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif

#if defined(__znver3__) || defined(__znver4__) || defined(__znver5__) || defined(__znver6__)
#define IS_AMD 1  // of the generations that the tuning for AMD was measured on, or near them
#else
#define IS_AMD 0
#endif

using Word = int32_t;  // one lane: a float, two bf16 numbers, or four bytes
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef Word Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

template <class Value>
Value load(const void* source) {
    Value value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class Value>
void store(void* target, Value value) {
    std::memcpy(target, &value, sizeof value);
}

inline Words splat(Word value) { return value - Words{}; }
inline Floats splat(float value) { return (Floats)splat(load<Word>(&value)); }

// With only 16 registers, a compiler must not load this any sooner than it is told to.
template <class Lane>
Words load_splat(const Lane& word) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
    Words words;
    asm volatile("vpbroadcastd %1, %0" : "=x"(words) : "m"(word));
    return words;
#else
    return splat(load<Word>(&word));
#endif
}

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Left to choose, a compiler might fuse the two in one tile and not in another.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512BW__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Good to the last bit or two. It is exactly 0 below -80, so that no slow subnormal number arises.
inline Floats exponential(Floats x) {
    constexpr float ROUNDING = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
    x = x > 80 ? splat(80.f) : x;
    const Floats shifted = x * 1.44269504f + ROUNDING, doublings = shifted - ROUNDING;
    const Floats rest = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = splat(1 / 720.f);
    for (float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f})
        series = multiply_add(series, rest, splat(term));
    return x < -80 ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
inline Floats silu(Floats x) { return x / (1 + exponential(-x)); }

inline float sum_of_squares(const float* numbers, int64_t count) {
    Floats squares{};
    float total = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) squares = multiply_add(load<Floats>(numbers + i), load<Floats>(numbers + i), squares);
    for (; i < count; i++) total += numbers[i] * numbers[i];
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    return total;
}

#define INLINE __attribute__((always_inline))

// A loop whose index is a constant in each turn, so that an array which it indexes can live in registers.
template <int COUNT, class Action>
INLINE inline void unrolled(Action action) {
    if constexpr (COUNT > 1) unrolled<COUNT - 1>(action);
    action(std::integral_constant<int, COUNT - 1>{});
}

// Calls `action` with `count` as a constant, so that so many sums can live in registers.
template <int MAX, class Action>
void with_constant(int count, Action action) {
    if constexpr (MAX > 1)
        if (count < MAX) return with_constant<MAX - 1>(count, action);
    action(std::integral_constant<int, MAX>{});
}
