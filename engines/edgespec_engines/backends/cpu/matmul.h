// Matrix products of a few rows with prepacked weights.
//
// A pass reads every weight from memory once, and that takes longer than the arithmetic for several
// rows. So the weights are fetched ahead while the arithmetic runs: the first few draft nodes then
// cost next to nothing.
//
// Every output is one running sum in the order of the inputs.
#pragma once

#include <tuple>

#include "matrix.h"

// Further ahead, the CPU takes the fetches and the reads for twice as many streams, and loses track.
constexpr int64_t FETCH_AHEAD_PIECES = 4096 / (PIECE_SIZE * sizeof(Words));

// Some rows of inputs in the form that one format's products read, cut into tiles of about one size.
template <class Format>
class Staged {
    static constexpr int SPAN = Format::SPAN;
    std::vector<typename Format::Span> spans;

public:
    struct Tile {
        typename Format::Span* spans;  // [span][row]
        int64_t first_row, num_rows;
    };
    std::vector<Tile> tiles;

    void fill(const float* inputs, int64_t num_rows, int64_t stride, int64_t num_inputs, const Threads& threads) {
        const int64_t num_tiles = round_up(num_rows, TILE_ROWS) / TILE_ROWS, num_spans = round_up(num_inputs, BLOCK) / SPAN;
        spans.resize(std::max<size_t>(spans.size(), num_rows * num_spans));
        tiles.resize(num_tiles);
        threads.for_each(num_tiles, [&](int64_t index, int) {
            const int64_t first = num_rows * index / num_tiles, count = num_rows * (index + 1) / num_tiles - first;
            tiles[index] = {&spans[first * num_spans], first, count};
            auto* span = tiles[index].spans;
            for (int64_t input = 0; input < num_spans * SPAN; input += SPAN)
                for (int64_t row = first; row < first + count; row++)
                    with_span<SPAN>(inputs + row * stride, input, num_inputs, [&](auto* some) { Format::stage(some, *span++); });
        });
    }
};

// The piece that a tile fetches, which moves on by a fraction for each piece that it reads.
struct Fetch {
    static constexpr int64_t WHOLE = 1024;
    uint64_t position, pace;
};

// Computes a panel's outputs for one tile's rows.
template <class Format, int ROWS>
__attribute__((noinline)) void run_tile(const Matrix matrix, const typename Format::Span* spans, int64_t panel, float* outputs, Fetch fetch) {
    constexpr bool IS_SCALED = Format::IS_SCALED;
    constexpr int PIECES = SPAN_PIECES<Format>, PARTS = Format::PARTS;
    const int64_t num_spans = matrix.depth() / Format::SPAN;
    typename Format::Sum sums[ROWS][2] = {};
    volatile Floats totals[ROWS][2] = {};  // in memory, which leaves the registers to the sums
    for (int64_t span = panel * num_spans; span < (panel + 1) * num_spans; span++, spans += ROWS) {
        if constexpr (IS_SCALED) {
            __builtin_prefetch(matrix.scales + fetch.position / Fetch::WHOLE / PIECES);
            unrolled<ROWS>([&](auto row) INLINE { sums[row][0] = sums[row][1] = splat(spans[row].start); });
        }
#pragma GCC unroll 1
        for (int piece = 0; piece < PIECES; piece++, fetch.position += fetch.pace) {
            const Words *weights = matrix.piece(span * PIECES + piece), *ahead = matrix.piece(fetch.position / Fetch::WHOLE);
#pragma GCC unroll 1
            for (int step = 0; step < PIECE_STEPS; step++, weights += 2, ahead += 2) {
                for (size_t line = 0; line < 2 * sizeof(Words); line += 64) __builtin_prefetch(reinterpret_cast<const char*>(ahead) + line);
#pragma GCC unroll 2
                for (int part = 0; part < PARTS; part++) {
                    const Words halves[] = {Format::part(weights[0], part), Format::part(weights[1], part)};
                    unrolled<ROWS>([&](auto row) INLINE {
                        const Words input = load_splat(spans[row].words[(piece * PIECE_STEPS + step) * PARTS + part]);
                        unrolled<2>([&](auto half) INLINE { sums[row][half] = Format::add(sums[row][half], halves[half], input); });
                    });
                }
            }
        }
        if constexpr (IS_SCALED) {
            const Words scales = matrix.scales[span];
            unrolled<2 * ROWS>([&](auto index) INLINE {
                constexpr int row = index / 2, half = index % 2;
                const Floats sum = __builtin_convertvector(Format::total(sums[row][half]), Floats) * (Floats)WidenedBf16::part(scales, half);
                totals[row][half] = multiply_add(sum, splat(spans[row].scale), totals[row][half]);
            });
        }
    }
    unrolled<2 * ROWS>([&](auto index) INLINE {
        constexpr int row = index / 2, half = index % 2;
        const int64_t column = panel * PANEL_WIDTH + half * LANES;
        const Floats total = IS_SCALED ? +totals[row][half] : (Floats)sums[row][half];
        store(outputs + row * matrix.width() + column, total + load<Floats>(matrix.biases + column));
    });
}

// Some of a matrix's panels. Without a list, it is all of them.
struct Panels {
    const int64_t* list;
    int64_t count;
};

template <class Format>
void multiply(const Matrix& matrix, const Staged<Format>& inputs, float* outputs, Panels panels, const Threads& threads) {
    const int64_t num_tiles = inputs.tiles.size(), num_pieces = matrix.depth() / Format::SPAN * SPAN_PIECES<Format>;
    // Only a panel's first tile would wait for memory, so each fetches its share of the next panel.
    const int64_t distance = num_tiles == 1 ? FETCH_AHEAD_PIECES : std::max(num_pieces, FETCH_AHEAD_PIECES);
    const uint64_t pace = round_up(Fetch::WHOLE, num_tiles) / num_tiles;
    threads.for_each(panels.list ? panels.count : matrix.width() / PANEL_WIDTH, [&](int64_t index, int) {
        const int64_t panel = panels.list ? panels.list[index] : index;
        Fetch fetch{uint64_t(panel * num_pieces + distance) * Fetch::WHOLE, pace};
        for (const auto& tile : inputs.tiles) {
            with_constant<TILE_ROWS>(tile.num_rows, [&](auto rows) {
                run_tile<Format, rows>(matrix, tile.spans, panel, outputs + tile.first_row * matrix.width(), fetch);
            });
            fetch.position += pace * num_pieces;
        }
    });
}

// Rows that several matrices multiply. They are staged once for each format among those.
class Inputs {
    const Threads& threads;
    const float* numbers = nullptr;
    int64_t num_rows = 0, stride = 0;
    std::tuple<Staged<F32>, Staged<Bf16>, Staged<Int8>, Staged<Int4>, Staged<Int16>> forms;

public:
    explicit Inputs(const Threads& threads) : threads(threads) {}

    // The rows must stay as they are until their last product.
    void take(const float* rows, int64_t count, int64_t row_stride) {
        numbers = rows, num_rows = count, stride = row_stride;
        std::apply([](auto&... staged) { (staged.tiles.clear(), ...); }, forms);
    }

    // `outputs` is [row][matrix.width()].
    void multiply_by(const Matrix& matrix, float* outputs, Panels panels = {}) {
        if (num_rows == 0) return;
        with_format(matrix.format, [&](auto format) {
            auto& staged = std::get<Staged<decltype(format)>>(forms);
            if (staged.tiles.empty()) staged.fill(numbers, num_rows, stride, matrix.num_inputs, threads);
            multiply(matrix, staged, outputs, panels, threads);
        });
    }
};
