// Sharing a call's work out among threads. Apple's compiler has no OpenMP.
//
// Each thread that calls the kernel has a pool of its own, so two models never wait for each other.
// A pass is hundreds of short jobs, and waking a thread takes longer than many of them. So workers
// spin between the jobs of one call, and sleep as soon as the call returns.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

template <class Condition>
void spin_until(Condition is_met) {
    constexpr int SPINS_BEFORE_YIELDING = 4096;  // a few microseconds; whoever we wait for may need our core
    for (int spins = 0; !is_met();)
        if (spins < SPINS_BEFORE_YIELDING)
            spins++;
        else
            std::this_thread::yield();
}

// Runs `member(data)` on so many threads that someone else keeps. torch lends us its own this way,
// since they spin between its operations, and would take the cores from ours.
using Team = void (*)(void (*member)(void*), void* data, unsigned count, unsigned flags);

class Pool {
public:
    ~Pool() {
        announce([&] { is_stopping = true; });
        for (auto& worker : workers) worker.join();
    }

    // The caller is thread 0 of `count`. With a team, our own workers sleep on.
    void wake(int count, Team lent) {
        if (int(shares.size()) != count) shares = std::vector<Share>(count);
        if ((team = lent)) return;
        try {
            while (int(workers.size()) + 1 < count) workers.emplace_back(&Pool::serve, this, int(workers.size()) + 1);
        } catch (const std::system_error&) {  // the threads that there are take over the others' shares
        }
        keep_workers_off_our_core();
        announce([&] { num_awake = count; });
    }

    void sleep() { num_awake = 0; }

    template <class Action>
    void for_each(int64_t num_indices, const Action& action) {
        const int64_t count = shares.size();
        for (int64_t thread = 0; thread < count; thread++) {
            shares[thread].next.store(num_indices * thread / count, std::memory_order_relaxed);
            shares[thread].end = num_indices * (thread + 1) / count;
        }
        job = {&action, [](const void* action, int64_t index, int thread) { (*static_cast<const Action*>(action))(index, thread); }};
        if (team) return work_in_team();
        open_job = ++num_jobs;
        work(0);
        // Only those who have joined are waited for, and not a worker that the system has put aside.
        open_job = NO_JOB;
        spin_until([&] { return num_working == 0; });
    }

private:
    // A run of neighbouring indices, so that a thread streams neighbouring weights.
    struct alignas(128) Share {
        std::atomic<int64_t> next;
        int64_t end;
    };
    struct Job {
        const void* action;
        void (*run)(const void* action, int64_t index, int thread);
    };
    static constexpr uint64_t NO_JOB = 0;

    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable has_news;
    bool is_stopping = false;
    std::atomic<int> num_awake{0};
    Team team = nullptr;

    // The caller changes these only while no job is open and no worker is at work.
    std::vector<Share> shares;
    Job job{};
    uint64_t num_jobs = 0;

    alignas(128) std::atomic<uint64_t> open_job{NO_JOB};
    alignas(128) std::atomic<int> num_working{0};

    // In a virtual machine, Linux often wakes a thread on the waker's core though another is idle, and
    // takes longer than a small model's pass to move it.
    void keep_workers_off_our_core() {
#if defined(__linux__)
        cpu_set_t others;
        const int core = sched_getcpu();
        if (core < 0 || sched_getaffinity(0, sizeof others, &others)) return;
        CPU_CLR(core, &others);
        for (auto& worker : workers) pthread_setaffinity_np(worker.native_handle(), sizeof others, &others);  // fails if there is no other
#endif
    }

    template <class Change>
    void announce(Change change) {
        {
            const std::lock_guard<std::mutex> lock(mutex);
            change();
        }
        has_news.notify_all();
    }

    void serve(int thread) {
        for (uint64_t last = NO_JOB; await_call(thread);) {
            uint64_t found = NO_JOB;
            spin_until([&] { return ((found = open_job) != NO_JOB && found != last) || thread >= num_awake; });
            if (found == NO_JOB) continue;
            // Counted first and checked second, so that the caller either sees us or we see it close.
            num_working++;
            if (open_job == found && thread < num_awake) work(thread);
            num_working--;
            last = found;
        }
    }

    bool await_call(int thread) {
        if (thread < num_awake) return true;
        std::unique_lock<std::mutex> lock(mutex);
        has_news.wait(lock, [&] { return is_stopping || thread < num_awake; });
        return !is_stopping;
    }

    void work_in_team() {
        std::atomic<int> num_members{0};
        auto member = [&] { work(num_members++); };
        team([](void* data) { (*static_cast<decltype(member)*>(data))(); }, &member, shares.size(), 0);
    }

    // Its own share first, and then what is left of the others': cores differ in speed.
    void work(int thread) {
        for (size_t turn = 0; turn < shares.size(); turn++) {
            Share& share = shares[(thread + turn) % shares.size()];
            for (int64_t index; (index = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
                job.run(job.action, index, thread);
        }
    }
};

// The threads of one call, which are awake for as long as this lives.
class Threads {
public:
    const int count;

    explicit Threads(int count, Team team = nullptr) : count(count), pool(count > 1 ? &own_pool() : nullptr) {
        if (pool) pool->wake(count, team);
    }
    ~Threads() {
        if (pool) pool->sleep();
    }
    Threads(const Threads&) = delete;

    // `action` takes an index, and the number of the thread that it runs on. It must not throw.
    template <class Action>
    void for_each(int64_t num_indices, Action action) const {
        if (pool && num_indices > 1) return pool->for_each(num_indices, action);
        for (int64_t index = 0; index < num_indices; index++) action(index, 0);
    }

private:
    Pool* const pool;

    // A forked child has a pool's state without its workers, so it must not use it or wait for them.
    struct Owner {
        Pool* pool = nullptr;
        pid_t process = 0;
        ~Owner() {
            if (process == getpid()) delete pool;
        }
    };

    static Pool& own_pool() {
        thread_local Owner owner;
        if (owner.process != getpid()) {
            owner.pool = new Pool;
            owner.process = getpid();
        }
        return *owner.pool;
    }
};
