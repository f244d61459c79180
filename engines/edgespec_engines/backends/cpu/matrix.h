// Where a matrix's weights lie.
//
// A *panel* has those of two vectors of outputs, and a *step* is a word for each of these outputs.
// The steps lie in the order of their use, cut into *pieces*. The pieces are dealt in turn into
// *stripes* that lie far apart, since a core reads several streams from memory faster than one.
#pragma once

#include "integer_formats.h"
#include "threads.h"

constexpr int PANEL_WIDTH = 2 * LANES;
constexpr int PIECE_STEPS = 4, PIECE_SIZE = 2 * PIECE_STEPS;  // in vectors
constexpr int NUM_STRIPES = 8;                                // as in matrix.py. On Zen 3, 4 are slower, and 12 much slower

// In the order of kernel.py's.
enum FormatName : int64_t { FORMAT_F32, FORMAT_BF16, FORMAT_Q8, FORMAT_Q4, FORMAT_QUICK_BF16 };

template <class Action>
auto with_format(FormatName name, Action action) {
    switch (name) {
        case FORMAT_F32: return action(F32{});
        case FORMAT_BF16: return action(Bf16{});
        case FORMAT_Q8: return action(Int8{});
        case FORMAT_Q4: return action(Int4{});
        default: return action(QuickBf16{});
    }
}

// Both sides are padded with zeros to whole blocks.
struct Matrix {
    Words* weights;  // where it begins in the first stripe
    Words* scales;   // [panel][span], as pairs of bf16, if the format has any
    float* biases;   // [output]
    FormatName format;
    int64_t stripe_size, num_outputs, num_inputs;

    int64_t width() const { return round_up(num_outputs, BLOCK); }
    int64_t depth() const { return round_up(num_inputs, BLOCK); }
    Words* piece(uint64_t index) const { return weights + index % NUM_STRIPES * stripe_size + index / NUM_STRIPES * PIECE_SIZE; }
};

template <class Format>
constexpr int SPAN_PIECES = Format::SPAN / Format::DEPTH / PIECE_STEPS;

// Calls `action` with the span that starts at `first`, padded where it passes `count`.
template <int SPAN, class Number, class Action>
void with_span(const Number* numbers, int64_t first, int64_t count, Action action) {
    if (first + SPAN <= count) return action(numbers + first);
    Number padded[SPAN] = {};
    std::copy(numbers + std::min(first, count), numbers + count, padded);
    action(padded);
}

// `source` is [output][input].
template <class Format>
void pack(const Matrix& matrix, const typename Format::Source* source, const Threads& threads) {
    constexpr int SPAN = Format::SPAN, STEPS = SPAN / Format::DEPTH;
    const int64_t num_spans = matrix.depth() / SPAN;
    threads.for_each(matrix.width() / PANEL_WIDTH, [&](int64_t panel, int) {
        for (int64_t span = 0; span < num_spans; span++) {
            Word words[PANEL_WIDTH][STEPS];
            uint16_t scales[LANES][2];
            for (int i = 0; i < PANEL_WIDTH; i++) {
                const int64_t output = panel * PANEL_WIDTH + i, length = output < matrix.num_outputs ? matrix.num_inputs : 0;
                with_span<SPAN>(source + output * length, span * SPAN, length, [&](auto* weights) {
                    if constexpr (Format::IS_SCALED) {
                        float floats[SPAN];
                        std::transform(weights, weights + SPAN, floats, from_bf16);
                        scales[i % LANES][i / LANES] = Format::encode(floats, words[i]);
                    } else {
                        std::memcpy(words[i], weights, sizeof words[i]);
                    }
                });
            }
            const int64_t index = panel * num_spans + span;
            for (int step = 0; step < STEPS; step++) {
                Words* target = matrix.piece(index * SPAN_PIECES<Format> + step / PIECE_STEPS) + step % PIECE_STEPS * 2;
                for (int i = 0; i < PANEL_WIDTH; i++) reinterpret_cast<Word*>(target)[i] = words[i][step];
            }
            if constexpr (Format::IS_SCALED) matrix.scales[index] = load<Words>(scales);
        }
    });
}
