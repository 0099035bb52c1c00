// What every kernel is given, and the loop that runs a list of them. program.py lays these structs out.

using Index = long long;

// The compiler turns these vectors into whichever instructions the processor has.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

enum Type : Index { FLOAT32, FLOAT64, INT64, BYTE };

struct Operand {
    void* data;  // null for one that is absent
    Type type;
    Index stride[4];  // in elements, along the instruction's four axes
    float* floats() const { return static_cast<float*>(data); }
};

// One thread's part of an instruction. No sum is split between parts, so their number changes no result.
struct Share {
    Index part, parts;
    Index begin(Index count) const { return count * part / parts; }
    Index end(Index count) const { return count * (part + 1) / parts; }
};

struct Instruction {
    void (*kernel)(const Instruction&, Share);
    Index most_parts;
    Index size[4];
    Operand operand[8];  // results first
};

#define KERNEL(name) extern "C" void name(const Instruction& op, Share share)

template <class T>
inline T smaller(T a, T b) {
    return b < a ? b : a;
}

extern "C" const Index lanes = LANES;

#ifdef _OPENMP
#include <omp.h>
#include <sched.h>

// Thread 0 runs the list and offers parts to the others. It takes back any part that nobody has begun, so a thread
// that loses its core to another program holds up at most the part that it is in the middle of.
class Team {
  public:
    static constexpr Index MOST_THREADS = 64;

    Team(const Instruction* list, Index count, Index threads) : list(list), count(count), threads(threads) {}

    void lead() {
        Index expected = 0;
        for (Index number = 1; number <= count; ++number) {
            const Index parts = parts_of(number);
            if (parts > 1) offered.set(number);
            list[number - 1].kernel(list[number - 1], {0, parts});
            for (Index part = 1; part < parts; ++part) try_part(number, part);
            expected += parts - 1;
            for (Index spins = 1; finished.get() != expected; ++spins) rest(spins);
        }
        offered.set(-1);
    }

    void help(Index part) {
        for (Index seen = 0, spins = 1, number; (number = offered.get()) >= 0; ++spins) {
            if (number != seen && part < parts_of(number)) try_part(number, part), spins = 1;
            seen = number;
            rest(spins);
        }
    }

  private:
    struct alignas(64) Counter {
        Index value = 0;
        Index get() const { return __atomic_load_n(&value, __ATOMIC_ACQUIRE); }
        void set(Index to) { __atomic_store_n(&value, to, __ATOMIC_RELEASE); }
    };

    Index parts_of(Index number) const { return smaller(list[number - 1].most_parts, threads); }

    void try_part(Index number, Index part) {
        Index last = taken[part].get();
        if (last >= number || !__sync_bool_compare_and_swap(&taken[part].value, last, number)) return;
        list[number - 1].kernel(list[number - 1], {part, parts_of(number)});
        __sync_fetch_and_add(&finished.value, 1);
    }

    static void rest(Index spins) {
        if (spins % (1 << 18) == 0) sched_yield();
    }

    const Instruction* list;
    Index count, threads;
    Counter offered, finished, taken[MOST_THREADS];
};
#endif

extern "C" void run(const Instruction* list, Index count, Index threads) {
#ifdef _OPENMP
    if (threads > 1) {
        threads = smaller(threads, Team::MOST_THREADS);
        Team team(list, count, threads);
#pragma omp parallel num_threads(threads)
        omp_get_thread_num() == 0 ? team.lead() : team.help(omp_get_thread_num());
        return;
    }
#endif
    for (Index i = 0; i < count; ++i) list[i].kernel(list[i], {0, 1});
}
