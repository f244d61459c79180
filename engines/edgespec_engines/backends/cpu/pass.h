// One pass of a Llama-like model, from the embeddings of its rows to their logits. As in Qwen3.5, some
// layers may have Gated DeltaNet in place of attention.
#pragma once

#include "attention.h"
#include "matmul.h"
#include "recurrence.h"

struct Attention {
    Matrix query, key, value;
    Matrix gate;                         // or one without outputs
    const float *query_norm, *key_norm;  // or null
    int64_t window, rotates;
};

struct DeltaNet {
    Matrix channels, gate, decay, rate;
    const float *convolution, *decay_scales, *decay_biases, *norm;
};

struct Layer {
    Attention attention;
    DeltaNet delta_net;
    Matrix output, gate, up, down;
    const float *mixer_norm, *mlp_norm;
    int64_t has_state, index;  // the index counts the layers of its kind
};

struct DeltaShape {
    int64_t num_key_heads, key_size, num_heads, value_size, convolution_length;
};

struct Network {
    const Layer* layers;
    Matrix unembedding;
    DeltaShape delta;
    const float *norm, *frequencies;
    int64_t num_layers, num_heads, num_kv_heads, head_size, rotary_size;
    float epsilon, rotary_factor;
};

struct Layout {
    Routes routes;
    const LayerCache* caches;  // by the index of each attention layer
    const Segment* segments;
    const int64_t *positions, *node_positions, *output_rows;
    int64_t num_segments, num_rows, max_nodes, num_outputs;
    Panels logit_panels;  // of the unembedding. The other logits are left as they are
};

// The layers whose outputs a draft head reads. -1 is the embedding, and the last layer's is normalised.
struct Taps {
    const int64_t* layer_ids;
    float* features;  // [row][tap][width]
    int64_t count;

    bool has(int64_t layer_id) const { return std::count(layer_ids, layer_ids + count, layer_id); }
};

// Queries that attend together, and so read their keys and values once. They are of one sequence and
// one KV head, among whose queries they are counted row by row.
struct QueryRun {
    const Segment* segment;
    int64_t kv_head, first;
    int count;
};

// Runs are as long as still gives every thread one, even if there is one row and one KV head.
inline std::vector<QueryRun> split_queries(const Network& network, const Layout& layout, int num_threads) {
    std::vector<QueryRun> runs;
    for (int length = QUERIES_AT_ONCE; length > 0 && int64_t(runs.size()) < num_threads; length--) {
        runs.clear();
        // Heads first, so that each thread has a like share of long and short sequences.
        for (int64_t kv_head = 0; kv_head < network.num_kv_heads; kv_head++)
            for (const Segment* segment = layout.segments; segment < layout.segments + layout.num_segments; segment++) {
                const int64_t total = segment->num_rows * network.num_heads / network.num_kv_heads;
                for (int64_t first = 0; first < total; first += length)
                    runs.push_back({segment, kv_head, first, int(std::min<int64_t>(length, total - first))});
            }
    }
    return runs;
}

template <class CacheFormat>
class Pass {
    using CachedHead = Head<CacheFormat>;
    const Network& network;
    const Layout& layout;
    const Threads& threads;
    int64_t num_rows = layout.num_rows;
    const DeltaShape& delta = network.delta;
    const int64_t num_delta_keys = delta.num_key_heads * delta.key_size, num_delta_values = delta.num_heads * delta.value_size;
    Rows hidden{num_rows, network.unembedding.num_inputs}, spare{num_rows, hidden.size};
    Rows queries{num_rows, network.num_heads * network.head_size}, attended{num_rows, queries.size};
    Rows keys{num_rows, network.num_kv_heads * network.head_size}, values{num_rows, keys.size};
    Rows channels{num_rows, 2 * num_delta_keys + num_delta_values}, decays{num_rows, delta.num_heads}, rates{num_rows, delta.num_heads};
    Rows convolved{num_rows, channels.size + 2 * delta.num_heads}, scanned{num_rows, num_delta_values};
    Rows gates{num_rows, network.layers[0].gate.num_outputs}, ups{num_rows, gates.size};
    Rows turns{num_rows, network.rotary_size};  // RoPE's cosines, and then its sines
    Rows scratch{threads.count, QUERIES_AT_ONCE * CachedHead::scratch_size(largest_room(), network.head_size)};
    Inputs inputs{threads};
    const int64_t group = network.num_heads / network.num_kv_heads;
    const std::vector<QueryRun> query_runs = split_queries(network, layout, threads.count);
    std::vector<const Segment*> segment_of;  // [row]

public:
    Pass(const Network& network, const Layout& layout, const Threads& threads) : network(network), layout(layout), threads(threads) {
        for (int64_t i = 0; i < layout.num_segments; i++) segment_of.insert(segment_of.end(), layout.segments[i].num_rows, layout.segments + i);
    }

    void run(const float* embeddings, float* logits, const Taps& taps) {
        const int64_t half = network.rotary_size / 2;
        threads.for_each(num_rows, [&](int64_t row, int) {
            std::copy_n(embeddings + row * hidden.size, hidden.size, hidden[row]);
            for (int64_t i = 0; i < half; i++) {
                const float angle = layout.positions[row] * network.frequencies[i];
                turns[row][i] = network.rotary_factor * std::cos(angle), turns[row][half + i] = network.rotary_factor * std::sin(angle);
            }
        });
        const int64_t last = network.num_layers - 1;
        for (int64_t number = 0; number <= last; number++) {
            const Layer& layer = network.layers[number];
            tap(taps, number - 1, nullptr);
            take_normalised(layer.mixer_norm);
            Rows& mixed = layer.has_state ? recur(layer.delta_net, layer.index) : attend(layer.attention, layer.index);
            if (number == last && !taps.has(last)) keep_output_rows({&hidden, &mixed});
            add_product(layer.output, mixed);
            feed_forward(layer);
        }
        tap(taps, last, network.norm);
        if (taps.has(last)) keep_output_rows({&hidden});
        take_normalised(network.norm);
        inputs.multiply_by(network.unembedding, logits, layout.logit_panels);
    }

private:
    int64_t largest_room() const {
        int64_t room = 0;
        for (int64_t i = 0; i < layout.num_segments; i++) room = std::max(room, layout.segments[i].room());
        return room;
    }

    Rows& attend(const Attention& layer, int64_t number) {
        inputs.multiply_by(layer.query, queries[0]);
        inputs.multiply_by(layer.key, keys[0]);
        inputs.multiply_by(layer.value, values[0]);
        threads.for_each(network.num_kv_heads * num_rows, [&](int64_t index, int) {
            write_to_cache(layer, number, index / num_rows, index % num_rows);
        });
        threads.for_each(query_runs.size(), [&](int64_t index, int thread) {
            attend_with(layer, number, query_runs[index], scratch[thread]);
        });
        if (layer.gate.num_outputs) {
            inputs.multiply_by(layer.gate, queries[0]);  // which have served
            combine(attended, queries, [](Floats value, Floats gate) { return value * sigmoid(gate); });
        }
        return attended;
    }

    CachedHead cached_head(const Attention& layer, int64_t number, int64_t kv_head, const Segment& segment) const {
        return {layout.caches[number], segment, kv_head, network.head_size, layer.window};
    }

    void write_to_cache(const Attention& layer, int64_t number, int64_t kv_head, int64_t row) {
        const Segment& segment = *segment_of[row];
        const int64_t column = kv_head * network.head_size;
        rotate(keys[row] + column, layer.key_norm, layer.rotates ? turns[row] : nullptr, 1);
        cached_head(layer, number, kv_head, segment).write(segment.slot_of(row), keys[row] + column, values[row] + column);
    }

    void attend_with(const Attention& layer, int64_t number, const QueryRun& run, float* own_scratch) {
        const Segment& segment = *run.segment;
        const int64_t size = network.head_size;
        Query some[QUERIES_AT_ONCE];
        for (int i = 0; i < run.count; i++) {
            const int64_t row = segment.first_row + (run.first + i) / group;
            const int64_t column = (run.kv_head * group + (run.first + i) % group) * size;
            rotate(queries[row] + column, layer.query_norm, layer.rotates ? turns[row] : nullptr, 1 / std::sqrt(float(size)));
            some[i] = {queries[row] + column, attended[row] + column, segment.slot_of(row), layout.positions[row],
                       layout.node_positions + row * layout.max_nodes};
        }
        const CachedHead cache = cached_head(layer, number, run.kv_head, segment);
        with_constant<QUERIES_AT_ONCE>(run.count, [&](auto known) { cache.template attend<known>(some, own_scratch); });
    }

    void rotate(float* numbers, const float* norm, const float* turn, float scale) const {
        if (norm) normalise(numbers, norm, network.head_size, numbers);
        for (int64_t i = 0; i < network.head_size; i++) numbers[i] *= scale;
        const int64_t half = turn ? network.rotary_size / 2 : 0;
        for (int64_t i = 0; i < half; i++) {
            const float x = numbers[i], y = numbers[half + i];
            numbers[i] = x * turn[i] - y * turn[half + i];
            numbers[half + i] = y * turn[i] + x * turn[half + i];
        }
    }

    Rows& recur(const DeltaNet& layer, int64_t number) {
        inputs.multiply_by(layer.channels, channels[0]);
        inputs.multiply_by(layer.decay, decays[0]);
        inputs.multiply_by(layer.rate, rates[0]);
        Recurrence(layout.routes, CONVOLUTION, number, channels, convolved, threads).convolve(layer.convolution, delta.convolution_length);
        threads.for_each(num_rows, [&](int64_t row, int) { prepare_scan(layer, row); });
        Recurrence(layout.routes, SCAN, number, convolved, scanned, threads).scan(delta.num_key_heads, delta.key_size, delta.num_heads, delta.value_size);
        threads.for_each(num_rows, [&](int64_t row, int) {
            for (float* head = scanned[row]; head < scanned[row] + scanned.size; head += delta.value_size) normalise(head, layer.norm, delta.value_size, head);
        });
        Rows gate{num_rows, scanned.size};
        inputs.multiply_by(layer.gate, gate[0]);
        combine(scanned, gate, [](Floats value, Floats gate) { return value * silu(gate); });
        return scanned;
    }

    void prepare_scan(const DeltaNet& layer, int64_t row) {
        float* numbers = convolved[row];
        for (int64_t i = 0; i < channels.size; i += LANES) store(numbers + i, silu(load<Floats>(numbers + i)));
        for (int64_t first = 0; first < 2 * num_delta_keys; first += delta.key_size) {
            const float squares = sum_of_squares(numbers + first, delta.key_size) + LENGTH_EPSILON;
            const float scale = 1 / std::sqrt(first < num_delta_keys ? squares * delta.key_size : squares);
            for (int64_t i = 0; i < delta.key_size; i++) numbers[first + i] *= scale;
        }
        for (int64_t head = 0; head < delta.num_heads; head++) {
            const float step = decays[row][head] + layer.decay_biases[head];
            const float softplus = std::max(step, 0.f) + std::log1p(std::exp(-std::abs(step)));
            numbers[channels.size + head] = std::exp(-layer.decay_scales[head] * softplus);
            numbers[channels.size + delta.num_heads + head] = 1 / (1 + std::exp(-rates[row][head]));
        }
    }

    void tap(const Taps& taps, int64_t layer_id, const float* norm) {
        for (int64_t index = 0; index < taps.count; index++)
            for (int64_t row = 0; taps.layer_ids[index] == layer_id && row < num_rows; row++) {
                float* target = taps.features + (row * taps.count + index) * hidden.size;
                std::copy_n(hidden[row], hidden.size, target);
                if (norm) normalise(target, norm, hidden.size, target);
            }
    }

    // After the last layer has mixed them, no row is of use to another.
    void keep_output_rows(std::initializer_list<Rows*> all) {
        num_rows = layout.num_outputs;
        for (int64_t row = 0; row < num_rows; row++)
            for (Rows* rows : all)
                std::memmove((*rows)[row], (*rows)[layout.output_rows[row]], rows->size * sizeof(float));
    }

    void feed_forward(const Layer& layer) {
        take_normalised(layer.mlp_norm);
        inputs.multiply_by(layer.gate, gates[0]);
        inputs.multiply_by(layer.up, ups[0]);
        combine(gates, ups, [](Floats gate, Floats up) { return silu(gate) * up; });
        add_product(layer.down, gates);
    }

    template <class Function>
    void combine(Rows& rows, Rows& others, Function function) {
        threads.for_each(num_rows, [&](int64_t row, int) {
            for (int64_t i = 0; i < rows.size; i += LANES) store(rows[row] + i, function(load<Floats>(rows[row] + i), load<Floats>(others[row] + i)));
        });
    }

    void add_product(const Matrix& matrix, Rows& rows) {
        inputs.take(rows[0], num_rows, rows.width);
        inputs.multiply_by(matrix, spare[0]);
        for (int64_t i = 0; i < num_rows * hidden.width; i++) hidden.numbers[i] += spare.numbers[i];
    }

    void take_normalised(const float* norm) {
        threads.for_each(num_rows, [&](int64_t row, int) { normalise(hidden[row], norm, hidden.size, spare[row]); });
        inputs.take(spare[0], num_rows, spare.width);
    }

    void normalise(const float* numbers, const float* norm, int64_t count, float* target) const {
        const float scale = 1 / std::sqrt(sum_of_squares(numbers, count) / count + network.epsilon);
        for (int64_t i = 0; i < count; i++) target[i] = numbers[i] * scale * norm[i];
    }
};

// Keys and values are cached in bf16, unless the weights are float32.
inline void run_pass(const Network& network, const Layout& layout, const float* embeddings, float* logits, const Taps& taps, const Threads& threads) {
    if (network.unembedding.format == FORMAT_F32)
        Pass<F32>(network, layout, threads).run(embeddings, logits, taps);
    else
        Pass<WidenedBf16>(network, layout, threads).run(embeddings, logits, taps);
}
