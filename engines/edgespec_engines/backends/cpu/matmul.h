// Matrix products of a few rows with prepacked weights.
//
// A pass reads every weight from memory once, and that takes longer than the arithmetic for several
// rows. So the weights lie in the order in which they are used, and are fetched ahead while the
// arithmetic runs: the first few draft nodes then cost next to nothing.
//
// Every output is one running sum in the order of the inputs.
#pragma once

#include "formats.h"
#include "threads.h"

// A panel holds the weights of two vectors of outputs.
constexpr int PANEL_WIDTH = 2 * LANES;
constexpr int64_t FETCH_AHEAD_BYTES = 32768;
// With so little arithmetic per vector, Zen 4 streams a third faster when left to itself. Zen 3 does not.
constexpr int MAX_UNFETCHED_WORK = IS_AMD && LANES == 16 ? 4 : 0;

// Both sides are padded with zeros to whole blocks.
struct Matrix {
    Words* panels;  // [panel][block]: two vectors per step, and then any scales as pairs of bf16
    float* biases;  // [output]
    int64_t num_outputs, num_inputs;

    int64_t width() const { return round_up(num_outputs, BLOCK); }
    int64_t num_blocks() const { return round_up(num_inputs, BLOCK) / BLOCK; }

    template <class Format>
    int64_t panel_size() const {
        return num_blocks() * (BLOCK / Format::DEPTH * 2 + Format::IS_SCALED);
    }
};

// Calls `action` with the block that starts at `first`, padded if it is the last.
template <class Number, class Action>
void with_block(const Number* numbers, int64_t first, int64_t count, Action action) {
    if (first + BLOCK <= count) return action(numbers + first);
    Number padded[BLOCK] = {};
    std::copy(numbers + std::min(first, count), numbers + count, padded);
    action(padded);
}

template <class Format>
void pack(const Matrix& matrix, const typename Format::Source* source, const Threads& threads) {
    constexpr int STEPS = BLOCK / Format::DEPTH;
    threads.for_each(matrix.width() / PANEL_WIDTH, [&](int64_t panel, int) {
        const int64_t first = panel * PANEL_WIDTH, num_inputs = matrix.num_inputs;
        Word* target = reinterpret_cast<Word*>(matrix.panels + panel * matrix.panel_size<Format>());
        for (int64_t input = 0; input < num_inputs; input += BLOCK) {
            Word words[PANEL_WIDTH][STEPS];
            uint16_t scales[LANES][2];
            for (int i = 0; i < PANEL_WIDTH; i++) {
                const int64_t length = first + i < matrix.num_outputs ? num_inputs : 0;
                with_block(source + (first + i) * length, input, length, [&](auto* weights) {
                    if constexpr (Format::IS_SCALED)
                        scales[i % LANES][i / LANES] = Format::encode(weights, words[i]);
                    else
                        Format::encode(weights, words[i]);
                });
            }
            for (int step = 0; step < STEPS; step++)
                for (int i = 0; i < PANEL_WIDTH; i++) *target++ = words[i][step];
            if constexpr (Format::IS_SCALED) std::memcpy(target, scales, sizeof scales), target += LANES;
        }
    });
}

// Some rows of inputs in the form that the products read, which several matrices can share.
template <class Format>
class Staged {
public:
    struct Tile {
        typename Format::Block* blocks;  // [block][row]
        int64_t first_row, num_rows;
    };
    std::vector<Tile> tiles;

    void fill(const float* inputs, int64_t num_rows, int64_t stride, int64_t num_inputs, const Threads& threads) {
        const int64_t num_tiles = round_up(num_rows, TILE_ROWS) / TILE_ROWS, num_blocks = round_up(num_inputs, BLOCK) / BLOCK;
        blocks.resize(std::max<size_t>(blocks.size(), num_rows * num_blocks));
        tiles.resize(num_tiles);
        threads.for_each(num_tiles, [&](int64_t index, int) {
            const int64_t first = num_rows * index / num_tiles, count = num_rows * (index + 1) / num_tiles - first;
            tiles[index] = {&blocks[first * num_blocks], first, count};
            auto* block = tiles[index].blocks;
            for (int64_t input = 0; input < num_inputs; input += BLOCK)
                for (int64_t row = first; row < first + count; row++)
                    with_block(inputs + row * stride, input, num_inputs, [&](auto* some) { Format::stage(some, *block++); });
        });
    }

private:
    std::vector<typename Format::Block> blocks;
};

struct Fetch {
    const char* ahead;
    int64_t vector_bytes;  // how far it moves on for each vector of weights
};

template <int ROWS, class Action>
__attribute__((always_inline)) inline void for_each_sum(Action action) {
#pragma GCC unroll 24
    for (int i = 0; i < 2 * ROWS; i++) action(i / 2, i % 2);
}

// Computes a panel's outputs, from `first` on, for one tile's rows.
template <class Format, int ROWS>
__attribute__((noinline)) void run_tile(
    const Matrix& matrix, const typename Format::Block* blocks, int64_t first, float* outputs, Fetch fetch) {
    constexpr bool IS_SCALED = Format::IS_SCALED, FETCHES = ROWS * Format::PARTS > MAX_UNFETCHED_WORK;
    const int64_t panel_size = matrix.panel_size<Format>(), width = matrix.width();
    const Words* weights = matrix.panels + first / PANEL_WIDTH * panel_size;
    typename Format::Sum sums[ROWS][2] = {};
    Floats totals[ROWS][2] = {};
    for (const Words* end = weights + panel_size; weights < end; blocks += ROWS) {
        if constexpr (IS_SCALED) for_each_sum<ROWS>([&](int row, int half) { sums[row][half] = splat(blocks[row].start); });
#pragma GCC unroll 1
        for (int step = 0; step < BLOCK / Format::DEPTH; step++, weights += 2, fetch.ahead += 2 * fetch.vector_bytes) {
            if constexpr (FETCHES)
                for (size_t line = 0; line < 2 * sizeof(Words); line += 64) __builtin_prefetch(fetch.ahead + line, 0, 2);
#pragma GCC unroll 2
            for (int part = 0; part < Format::PARTS; part++)
                for_each_sum<ROWS>([&](int row, int half) {
                    const Word input = blocks[row].words[step * Format::PARTS + part];
                    sums[row][half] = Format::add(sums[row][half], Format::part(weights[half], part), input);
                });
        }
        if constexpr (IS_SCALED) {
            if constexpr (FETCHES) __builtin_prefetch(fetch.ahead, 0, 2);
            const Words scales = *weights++;
            fetch.ahead += fetch.vector_bytes;
            for_each_sum<ROWS>([&](int row, int half) {
                const Floats sum = __builtin_convertvector(sums[row][half], Floats) * (Floats)WidenedBf16::part(scales, half);
                totals[row][half] = multiply_add(sum, splat(blocks[row].scale), totals[row][half]);
            });
        }
    }
    for_each_sum<ROWS>([&](int row, int half) {
        const int64_t column = first + half * LANES;
        const Floats total = IS_SCALED ? totals[row][half] : (Floats)sums[row][half];
        store(outputs + row * width + column, total + load<Floats>(matrix.biases + column));
    });
}

// `outputs` is [row][matrix.width()].
template <class Format>
void multiply(const Matrix& matrix, const Staged<Format>& inputs, float* outputs, const Threads& threads) {
    const int64_t num_tiles = inputs.tiles.size(), panel_size = matrix.panel_size<Format>();
    if (num_tiles == 0) return;
    // Only a panel's first tile would wait for memory, so each fetches its share of the next panel.
    const int64_t panel_bytes = panel_size * sizeof(Words), vector_bytes = round_up(sizeof(Words), num_tiles) / num_tiles;
    const int64_t distance = num_tiles == 1 ? FETCH_AHEAD_BYTES : std::max(panel_bytes, FETCH_AHEAD_BYTES);
    threads.for_each(matrix.width() / PANEL_WIDTH, [&](int64_t panel, int) {
        Fetch fetch{reinterpret_cast<const char*>(matrix.panels) + panel * panel_bytes + distance, vector_bytes};
        for (const auto& tile : inputs.tiles) {
            with_constant<TILE_ROWS>(tile.num_rows, [&](auto rows) {
                run_tile<Format, rows>(matrix, tile.blocks, panel * PANEL_WIDTH, outputs + tile.first_row * matrix.width(), fetch);
            });
            fetch.ahead += vector_bytes * panel_size;
        }
    });
}
