// One formula over operands of any strides and types. It sees them a block at a time, as dense arrays of T.

constexpr Index BLOCK = 1024;

// The rows and columns, of an instruction's last two axes, that are worked on together.
struct Block {
    Index corner[4], rows, columns;

    Index offset_in(const Operand& x) const {
        return corner[0] * x.stride[0] + corner[1] * x.stride[1] + corner[2] * x.stride[2] + corner[3] * x.stride[3];
    }
    template <class T>
    bool is_dense_in(const Operand& x) const {
        return x.type == (sizeof(T) == 4 ? FLOAT32 : FLOAT64) && x.stride[3] == 1 && (rows == 1 || x.stride[2] == columns);
    }
};

template <class Visit>
inline void for_each_block(const Instruction& op, Share share, Visit visit) {
    const Index* size = op.size;
    const Index columns = smaller(size[3], BLOCK), rows = smaller(size[2], BLOCK / columns);
    const Index across = (size[3] + columns - 1) / columns, down = (size[2] + rows - 1) / rows;
    const Index count = size[0] * size[1] * down * across;
    for (Index i = share.begin(count), end = share.end(count); i < end; ++i) {
        const Index plane = i / across / down, row = i / across % down * rows, column = i % across * columns;
        visit(Block{{plane / size[1], plane % size[1], row, column}, smaller(rows, size[2] - row), smaller(columns, size[3] - column)});
    }
}

template <class To, class From>
__attribute__((noinline)) void move(To* to, const Index* to_stride, const From* from, const Index* from_stride, const Block& block) {
    const Index columns = block.columns, to_step = to_stride[1], from_step = from_stride[1];
    for (Index row = 0; row < block.rows; ++row, to += to_stride[0], from += from_stride[0]) {
        if (to_step == 1 && from_step == 1) {
#pragma omp simd
            for (Index i = 0; i < columns; ++i) to[i] = To(from[i]);
        } else if (to_step == 1 && from_step == 0) {
            const To value = To(*from);
#pragma omp simd
            for (Index i = 0; i < columns; ++i) to[i] = value;
        } else {
            for (Index i = 0; i < columns; ++i) to[i * to_step] = To(from[i * from_step]);
        }
    }
}

template <class T>
void load(T* to, const Index* stride, const Operand& x, const Block& block) {
    const Index offset = block.offset_in(x);
    switch (x.type) {
        case FLOAT32: return move(to, stride, static_cast<float*>(x.data) + offset, x.stride + 2, block);
        case FLOAT64: return move(to, stride, static_cast<double*>(x.data) + offset, x.stride + 2, block);
        case INT64: return move(to, stride, static_cast<Index*>(x.data) + offset, x.stride + 2, block);
        case BYTE: return move(to, stride, static_cast<unsigned char*>(x.data) + offset, x.stride + 2, block);
    }
}

template <class T>
void store(const T* from, const Index* stride, const Operand& x, const Block& block) {
    const Index offset = block.offset_in(x);
    switch (x.type) {
        case FLOAT32: return move(static_cast<float*>(x.data) + offset, x.stride + 2, from, stride, block);
        case FLOAT64: return move(static_cast<double*>(x.data) + offset, x.stride + 2, from, stride, block);
        case INT64: return move(static_cast<Index*>(x.data) + offset, x.stride + 2, from, stride, block);
        case BYTE: return move(static_cast<bool*>(x.data) + offset, x.stride + 2, from, stride, block);
    }
}

template <class T>
using DenseLoop = void (*)(T* const* operands, Index count);

template <class T>
__attribute__((noinline)) void elementwise(const Instruction& op, Share share, int operands, DenseLoop<T> loop) {
    alignas(64) T scratch[6][BLOCK + 16];  // padded, or the rows would compete for the same cache lines
    Index filled = 0;                      // elements of scratch that already hold the single numbers
    for_each_block(op, share, [&](const Block& block) {
        T* dense[6] = {};
        const Index stride[2] = {block.columns, 1}, count = block.rows * block.columns;
        for (int i = 0; i < operands; ++i) {
            const Operand& x = op.operand[i];
            const bool is_single = !(x.stride[0] | x.stride[1] | x.stride[2] | x.stride[3]);
            dense[i] = block.is_dense_in<T>(x) ? static_cast<T*>(x.data) + block.offset_in(x) : scratch[i];
            if (i == 0 || dense[i] != scratch[i]) continue;
            if (!is_single) load(scratch[i], stride, x, block);
            else if (filled < count) load(scratch[i], stride, x, Block{{}, 1, count});
        }
        filled = filled < count ? count : filled;
        loop(dense, count);
        if (dense[0] == scratch[0]) store(scratch[0], stride, op.operand[0], block);
    });
}

// formulas.py writes one of these for each formula and type. The operands are called a, b, c, d and e.
#define FORMULA(name, Number, inputs, formula)                                                              \
    KERNEL(name) {                                                                                          \
        using T = Number;                                                                                   \
        elementwise<T>(op, share, inputs + 1, [](T* const* dense, Index count) {                            \
            const auto input = [&](int i) -> const T* { return dense[smaller(i, inputs)]; };                \
            const T *as = input(1), *bs = input(2), *cs = input(3), *ds = input(4), *es = input(5);         \
            T* result = dense[0];                                                                           \
            _Pragma("omp simd") for (Index i = 0; i < count; ++i) {                                         \
                [[maybe_unused]] const T a = as[i], b = bs[i], c = cs[i], d = ds[i], e = es[i];             \
                result[i] = formula;                                                                        \
            }                                                                                               \
        });                                                                                                 \
    }

// A copy to float32 needs no scratch.
KERNEL(copy_to_float) {
    const Operand& to = op.operand[0];
    for_each_block(op, share, [&](const Block& block) { load(to.floats() + block.offset_in(to), to.stride + 2, op.operand[1], block); });
}
