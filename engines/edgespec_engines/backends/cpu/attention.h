// Attention over a trunk and the draft nodes below it.
//
// Every sum runs over the slots in their order, and a slot that a row does not see adds exactly 0.
// A node's ancestors come in the order of their positions. So a token's result is the same to the
// bit as a node of any tree, in a prefill, and alone.
#pragma once

#include "formats.h"

constexpr int QUERIES_AT_ONCE = 6;
constexpr int SLOTS_AT_ONCE = 2 * LANES;
constexpr int PAGE_SLOTS = 32;  // as in pages.py
static_assert(PAGE_SLOTS % SLOTS_AT_ONCE == 0);

// One layer's view of the pool: where its keys and values lie in the first page.
struct LayerCache {
    Word* keys;    // [head][word][PAGE_SLOTS], so that a vector scores many slots
    Word* values;  // [head][chunk][PAGE_SLOTS][LANES]
    int64_t page_stride, group;
};

// One sequence's rows in a pass. They belong in its last slots.
struct Segment {
    const int32_t* pages;  // [group][page]
    int64_t trunk_length, num_slots, first_row, num_rows;

    int64_t room() const { return round_up(num_slots, PAGE_SLOTS); }
    int64_t slot_of(int64_t row) const { return num_slots - num_rows + row - first_row; }
};

struct Query {
    const float* numbers;
    float* output;
    int64_t slot, position;
    const int64_t* node_positions;  // where it sees each node, as in layout.py
};

// The keys and values of one head, in one layer of one sequence.
template <class Format>
class Head {
    static constexpr int DEPTH = Format::DEPTH;
    const int64_t size, num_words, num_chunks, room, trunk_length, window, page_stride;
    const int32_t* const pages;
    Word *const keys, *const values;

public:
    Head(const LayerCache& cache, const Segment& segment, int64_t index, int64_t size, int64_t window)
        : size(size),
          num_words(size / DEPTH),
          num_chunks(round_up(num_words, LANES) / LANES),
          room(segment.room()),
          trunk_length(segment.trunk_length),
          window(window),
          page_stride(cache.page_stride),
          pages(segment.pages + cache.group * room / PAGE_SLOTS),
          keys(cache.keys + index * num_words * PAGE_SLOTS),
          values(cache.values + index * num_chunks * PAGE_SLOTS * LANES) {}

    static int64_t scratch_size(int64_t room, int64_t size) { return room + round_up(size, DEPTH * LANES); }

    void write(int64_t slot, const float* key, const float* value) const {
        for (int64_t word = 0; word < num_words; word++) key_at(slot)[word * PAGE_SLOTS] = narrow(key + word * DEPTH);
        for (int64_t word = 0; word < num_chunks * LANES; word++)
            value_at(slot, word / LANES)[word % LANES] = word < num_words ? narrow(value + word * DEPTH) : 0;
    }

    // The queries come in the order of their slots. `scratch` has COUNT times `scratch_size` numbers.
    template <int COUNT>
    void attend(const Query* queries, float* scratch) const {
        float* const weights = scratch;               // [query][room]
        float* const mixed = scratch + COUNT * room;  // [chunk][query][part][lane]
        int64_t begin = trunk_length;
        for (int i = 0; i < COUNT; i++) begin = std::clamp<int64_t>(queries[i].position - window + 1, 0, begin);
        begin -= begin % SLOTS_AT_ONCE;
        const int64_t end = queries[COUNT - 1].slot + 1;
        for (int64_t slot = begin; slot < end; slot += SLOTS_AT_ONCE) score<COUNT>(queries, slot, weights);
        for (int i = 0; i < COUNT; i++) weigh(queries[i], begin, end, weights + i * room);

        constexpr int CHUNK = DEPTH * LANES;
        std::fill_n(mixed, num_chunks * COUNT * CHUNK, 0.f);
        float totals[COUNT] = {};
        for (int64_t slot = begin; slot < end;) {
            const int64_t page_end = std::min(round_up(slot + 1, PAGE_SLOTS), end);
            for (int64_t chunk = 0; chunk < num_chunks; chunk++) mix<COUNT>(chunk, slot, page_end, weights, mixed + chunk * COUNT * CHUNK);
            for (; slot < page_end; slot++) unrolled<COUNT>([&](auto i) INLINE { totals[i] += weights[i * room + slot]; });
        }
        for (int i = 0; i < COUNT; i++)
            for (int64_t j = 0; j < size; j++) queries[i].output[j] = mixed[(j / CHUNK * COUNT + i) * CHUNK + j % DEPTH * LANES + j % CHUNK / DEPTH] / totals[i];
    }

private:
    int64_t page_of(int64_t slot) const { return pages[slot / PAGE_SLOTS] * page_stride; }
    Word* key_at(int64_t slot) const { return keys + page_of(slot) + slot % PAGE_SLOTS; }
    Word* value_at(int64_t slot, int64_t chunk) const { return values + page_of(slot) + (chunk * PAGE_SLOTS + slot % PAGE_SLOTS) * LANES; }

    // The way to the same place in the next page, which the CPU cannot foresee by itself.
    int64_t ahead_of(int64_t slot) const { return page_of(std::min(slot + PAGE_SLOTS, room - 1)) - page_of(slot); }

    static Word narrow(const float* numbers) {
        typename Format::Source parts[DEPTH];
        for (int part = 0; part < DEPTH; part++) parts[part] = Format::narrow(numbers[part]);
        return load<Word>(parts);
    }

    template <int COUNT>
    void score(const Query* queries, int64_t slot, float* scores) const {
        Floats sums[COUNT][2] = {};
        const Word* some = key_at(slot);
        const int64_t ahead = ahead_of(slot);
        for (int64_t word = 0; word < num_words; word++, some += PAGE_SLOTS) {
            for (int line = 0; line < SLOTS_AT_ONCE; line += 16) __builtin_prefetch(some + ahead + line);
            unrolled<DEPTH>([&](auto part) INLINE {
                const Words halves[] = {Format::part(load<Words>(some), part), Format::part(load<Words>(some + LANES), part)};
                unrolled<COUNT>([&](auto i) INLINE {
                    const Words input = load_splat(queries[i].numbers[word * DEPTH + part]);
                    unrolled<2>([&](auto half) INLINE { sums[i][half] = Format::add(sums[i][half], halves[half], input); });
                });
            });
        }
        unrolled<2 * COUNT>([&](auto i) INLINE { store(scores + i / 2 * room + slot + i % 2 * LANES, sums[i / 2][i % 2]); });
    }

    // Turns scores into weights, which do not yet sum to 1.
    void weigh(const Query& query, int64_t begin, int64_t end, float* scores) const {
        const int64_t oldest = query.position - window + 1, padded_end = round_up(end, LANES);
        std::fill(scores + begin, scores + std::clamp(oldest, begin, trunk_length), -INFINITY);
        for (int64_t slot = trunk_length; slot < query.slot; slot++) {
            const int64_t position = query.node_positions[slot - trunk_length];
            if (position < oldest || position > query.position) scores[slot] = -INFINITY;
        }
        std::fill(scores + query.slot + 1, scores + padded_end, -INFINITY);
        Floats highest = splat(-INFINITY);
        for (int64_t slot = begin; slot < end; slot += LANES) {
            const auto some = load<Floats>(scores + slot);
            highest = some > highest ? some : highest;
        }
        float top = highest[0];
        for (int lane = 1; lane < LANES; lane++) top = std::max(top, +highest[lane]);
        for (int64_t slot = begin; slot < end; slot += LANES) store(scores + slot, exponential(load<Floats>(scores + slot) - top));
    }

    // Adds the weighted values of some slots of one page to a chunk's sums.
    template <int COUNT>
    void mix(int64_t chunk, int64_t slot, int64_t end, const float* weights, float* mixed) const {
        Floats sums[COUNT][DEPTH];
        unrolled<COUNT * DEPTH>([&](auto i) INLINE { sums[i / DEPTH][i % DEPTH] = load<Floats>(mixed + i * LANES); });
        const int64_t ahead = ahead_of(slot);
        for (const Word* some = value_at(slot, chunk); slot < end; slot++, some += LANES) {
            __builtin_prefetch(some + ahead);
            Words parts[DEPTH];
            unrolled<DEPTH>([&](auto part) INLINE { parts[part] = Format::part(load<Words>(some), part); });
            unrolled<COUNT>([&](auto i) INLINE {
                const Words weight = load_splat(weights[i * room + slot]);
                unrolled<DEPTH>([&](auto part) INLINE { sums[i][part] = Format::add(sums[i][part], parts[part], weight); });
            });
        }
        unrolled<COUNT * DEPTH>([&](auto i) INLINE { store(mixed + i * LANES, sums[i / DEPTH][i % DEPTH]); });
    }
};
