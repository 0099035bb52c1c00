// result = left @ right + addend, along the axes (batch, row, column, depth).
// The right side is first packed into panels two vectors wide, once for all the steps of a scan that use it.

constexpr Index PANEL = 2 * LANES;
constexpr int TILE_ROWS = LANES == 16 ? 8 : 6;  // as many as fit the registers
constexpr Index BLOCK_ROWS = 24 * TILE_ROWS, BLOCK_DEPTH = 256;  // as many as fit the caches

// Operands: the panels (batch, panel, depth, PANEL), and the right side.
KERNEL(pack) {
    const Operand& right = op.operand[1];
    const Index depth = op.size[3], panels = (op.size[2] + PANEL - 1) / PANEL, count = op.size[0] * panels;
    const Index column_step = right.stride[2], depth_step = right.stride[3];
    for (Index i = share.begin(count), end = share.end(count); i < end; ++i) {
        const Index first = i % panels * PANEL, columns = smaller(PANEL, op.size[2] - first);
        const float* from = right.floats() + i / panels * right.stride[0] + first * column_step;
        float* to = op.operand[0].floats() + i * depth * PANEL;
        for (Index k = 0; k < depth; ++k, from += depth_step, to += PANEL) {
            if (columns == PANEL && column_step == 1) {
                __builtin_memcpy(to, from, sizeof(float) * PANEL);
                continue;
            }
            __builtin_memset(to, 0, sizeof(float) * PANEL);
            for (Index j = 0; j < columns; ++j) to[j] = from[j * column_step];
        }
    }
}

struct Matrix {
    float* data;
    Index row_step, column_step;
    float& at(Index row, Index column) const { return data[row * row_step + column * column_step]; }
    Matrix from(Index row, Index column) const { return {data ? &at(row, column) : nullptr, row_step, column_step}; }
};

template <int Rows, int Vectors>
void tile(const Matrix& result, const Matrix& left, const Vector* panel, const Matrix& addend, Index rows, Index columns, Index depth) {
    if constexpr (Rows > 1)
        if (rows < Rows) return tile<Rows - 1, Vectors>(result, left, panel, addend, rows, columns, depth);
    Vector sums[Rows * Vectors] = {};
    const float* factors = left.data;
    const Index row_step = left.row_step, depth_step = left.column_step;
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, factors += depth_step, panel += 2) {
#pragma GCC unroll 16
        for (int i = 0; i < Rows * Vectors; ++i) sums[i] += factors[i / Vectors * row_step] * panel[i % Vectors];
    }
    if (columns == Vectors * LANES && result.column_step == 1 && (!addend.data || addend.column_step == 1)) {
        const Matrix to = result, plus = addend;
#pragma GCC unroll 16
        for (int i = 0; i < Rows * Vectors; ++i) {
            if (plus.data) sums[i] += reinterpret_cast<Vector*>(&plus.at(i / Vectors, 0))[i % Vectors];
            reinterpret_cast<Vector*>(&to.at(i / Vectors, 0))[i % Vectors] = sums[i];
        }
        return;
    }
    float spilled[Rows][Vectors * LANES];
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Vectors; ++i) reinterpret_cast<Vector*>(spilled)[i] = sums[i];
#pragma GCC unroll 1
    for (int row = 0; row < Rows; ++row)
        for (Index j = 0; j < columns; ++j) result.at(row, j) = spilled[row][j] + (addend.data ? addend.at(row, j) : 0);
}

// On x86, numbers below 1e-38 take many times as long, and a saturated head's gradients are full of them.
struct TinyNumbersAreZero {
#ifdef __SSE2__
    const unsigned before = __builtin_ia32_stmxcsr();
    TinyNumbersAreZero() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~TinyNumbersAreZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// Operands: the result, the left side, the panels, and the addend if there is one.
KERNEL(product) {
    [[maybe_unused]] const TinyNumbersAreZero mode;
    const Index rows = op.size[1], columns = op.size[2], depth = op.size[3];
    const Index panels = (columns + PANEL - 1) / PANEL, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    // With few rows, reading the weights is the cost, so each thread takes some columns and reads only their weights.
    const Share whole{0, 1}, of_rows = rows >= 64 ? share : whole, of_panels = rows >= 64 ? whole : share;
    const Index first_row = of_rows.begin(tiles) * TILE_ROWS, last_row = smaller(rows, of_rows.end(tiles) * TILE_ROWS);
    for (Index batch = 0; batch < op.size[0]; ++batch) {
        const auto matrix = [&](int i, int column_axis) {
            const Operand& x = op.operand[i];
            return Matrix{x.floats() + batch * x.stride[0], x.stride[1], x.stride[column_axis]};
        };
        const Matrix result = matrix(0, 2), left = matrix(1, 3), addend = matrix(3, 2);
        for (Index top = first_row; top < last_row; top += BLOCK_ROWS)
            for (Index k = 0; k < depth; k += BLOCK_DEPTH)
                for (Index p = of_panels.begin(panels), end = of_panels.end(panels); p < end; ++p) {
                    const auto* panel = reinterpret_cast<Vector*>(op.operand[2].floats() + ((batch * panels + p) * depth + k) * PANEL);
                    const Index column = p * PANEL, width = smaller(PANEL, columns - column);
                    const auto multiply = width > LANES ? tile<TILE_ROWS, 2> : tile<TILE_ROWS, 1>;
                    for (Index row = top; row < smaller(last_row, top + BLOCK_ROWS); row += TILE_ROWS)
                        multiply(result.from(row, column), left.from(row, k), panel, (k ? result : addend).from(row, column),
                                 last_row - row, width, smaller(BLOCK_DEPTH, depth - k));
                }
    }
}
