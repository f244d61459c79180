// What kernel.py calls. A row's result is the same to the bit whatever other rows a call has, and
// however many threads.

#include <new>

#include "pass.h"

namespace {

// Returns false if memory ran out. kernel.py numbers the formats.
template <class Action>
bool call(int format, int num_threads, Action action, Team team = nullptr) try {
    const Threads threads(num_threads, team);
    format == 0 ? action(F32{}, threads) : format == 1 ? action(Bf16{}, threads) : action(Int8{}, threads);
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int edgespec_lanes() { return LANES; }

bool edgespec_pack(int format, int num_threads, const Matrix* matrix, const void* source) {
    return call(format, num_threads, [&](auto kind, const Threads& threads) {
        pack<decltype(kind)>(*matrix, static_cast<const typename decltype(kind)::Source*>(source), threads);
    });
}

bool edgespec_multiply(int format, int num_threads, const Matrix* matrix, const float* inputs, int64_t num_rows, float* outputs, Team team) {
    return call(format, num_threads, [&](auto kind, const Threads& threads) {
        Staged<decltype(kind)> staged;
        staged.fill(inputs, num_rows, matrix->num_inputs, matrix->num_inputs, threads);
        multiply(*matrix, staged, outputs, threads);
    }, team);
}

bool edgespec_run(int format, int num_threads, const Network* network, const Layout* layout, const float* embeddings, float* logits, const Taps* taps) {
    return call(format, num_threads, [&](auto kind, const Threads& threads) {
        Pass<decltype(kind)>(*network, *layout, threads).run(embeddings, logits, *taps);
    });
}
}
#pragma GCC visibility pop
