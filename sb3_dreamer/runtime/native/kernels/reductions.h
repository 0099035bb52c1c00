// Sums, maxima and running totals along the middle axis of a dense (outer, length, inner) array, and norms of rows.

// Sums term(0) ... term(count - 1), in pieces so that rounding does not build up.
template <class Term>
INLINE float total(Index count, Term term) {
    double whole = 0;
    for (Index start = 0; start < count; start += BLOCK) {
        float sum = 0;
        const Index end = smaller(count, start + BLOCK);
#pragma omp simd reduction(+ : sum)
        for (Index i = start; i < end; ++i) sum += term(i);
        whole += sum;
    }
    return whole;
}

// Gives visit(result, x, columns) each of the share's slices of up to 128 columns.
template <class Visit>
INLINE void for_each_slice(const Instruction& op, Share share, Index result_length, Visit visit) {
    const Index length = op.size[2], inner = op.size[3], slices = (inner + 127) / 128, count = op.size[1] * slices;
    for (Index i = share.begin(count), end = share.end(count); i < end; ++i) {
        const Index outer = slices == 1 ? i : i / slices, column = (i - outer * slices) * 128;
        visit(op.operand[0].floats() + outer * result_length * inner + column,
              op.operand[1].floats() + outer * length * inner + column, smaller<Index>(128, inner - column));
    }
}

template <bool KeepsEveryStep, class Combine>
INLINE void fold(const Instruction& op, Share share, Combine combine) {
    const Index length = op.size[2], inner = op.size[3], step = KeepsEveryStep ? inner : 0;
    for_each_slice(op, share, KeepsEveryStep ? length : 1, [&](float* result, const float* x, Index columns) {
#pragma omp simd
        for (Index i = 0; i < columns; ++i) result[i] = x[i];
        for (Index row = 1; row < length; ++row, result += step) {
#pragma omp simd
            for (Index i = 0; i < columns; ++i) result[step + i] = combine(result[i], x[row * inner + i]);
        }
    });
}

KERNEL(cumsum) { fold<true>(op, share, [](float a, float b) { return a + b; }); }
KERNEL(cumprod) { fold<true>(op, share, [](float a, float b) { return a * b; }); }

KERNEL(sum) {
    if (op.size[3] > 1) return fold<false>(op, share, [](float a, float b) { return a + b; });
    for_each_slice(op, share, 1, [&](float* result, const float* x, Index) { *result = total(op.size[2], [&](Index i) { return x[i]; }); });
}

// NaN is passed over. Every use goes on to subtract the maximum from the same numbers, which brings it back.
KERNEL(largest) {
    if (op.size[3] > 1) return fold<false>(op, share, [](float a, float b) { return b > a ? b : a; });
    for_each_slice(op, share, 1, [&](float* result, const float* x, Index) {
        float best = -INFINITE;
#pragma omp simd reduction(max : best)
        for (Index i = 0; i < op.size[2]; ++i) best = x[i] > best ? x[i] : best;
        *result = best;
    });
}

// LayerNorm, or RMSNorm if there is no place for the mean. Operands: y, mean, 1 / std, x, weight, bias, epsilon.
KERNEL(norm) {
    const Index rows = op.size[2], width = op.size[3];
    float *means = op.operand[1].floats(), *gains = op.operand[2].floats();
    const float *weight = op.operand[4].floats(), *bias = op.operand[5].floats(), epsilon = *op.operand[6].floats();
    const float inverse_width = 1.f / width;
    // Rows go in groups, since one row's steps would each wait for the one before.
    for (Index first = share.begin(rows), end = share.end(rows); first < end; first += 8) {
        const Index count = smaller<Index>(8, end - first);
        const float* x = op.operand[3].floats() + first * width;
        float *y = op.operand[0].floats() + first * width, mean[8] = {};
        for (Index r = 0; means && r < count; ++r)
            means[first + r] = mean[r] = inverse_width * total(width, [&](Index i) { return x[r * width + i]; });
        for (Index r = 0; r < count; ++r) {
            const auto square = [&](Index i) { return (x[r * width + i] - mean[r]) * (x[r * width + i] - mean[r]); };
            gains[first + r] = 1 / root(inverse_width * total(width, square) + epsilon);
        }
        for (Index r = 0; r < count; ++r) {
            const float center = mean[r], gain = gains[first + r];
#pragma omp simd
            for (Index i = 0; i < width; ++i) y[r * width + i] = (x[r * width + i] - center) * gain * weight[i] + bias[i];
        }
    }
}

// Operands: the gradient of x, that of y, x, mean, 1 / std, weight.
KERNEL(norm_input_gradient) {
    const Index rows = op.size[2], width = op.size[3];
    const float *means = op.operand[3].floats(), *weight = op.operand[5].floats(), inverse_width = 1.f / width;
    for (Index row = share.begin(rows), end = share.end(rows); row < end; ++row) {
        const float *dy = op.operand[1].floats() + row * width, *x = op.operand[2].floats() + row * width;
        const float mean = means ? means[row] : 0, gain = op.operand[4].floats()[row];
        float *dx = op.operand[0].floats() + row * width, shift = 0, slope = 0;
#pragma omp simd reduction(+ : shift, slope)
        for (Index i = 0; i < width; ++i) shift += dy[i] * weight[i], slope += dy[i] * weight[i] * (x[i] - mean);
        shift *= means ? inverse_width : 0, slope *= gain * gain * inverse_width;
#pragma omp simd
        for (Index i = 0; i < width; ++i) dx[i] = gain * (dy[i] * weight[i] - shift - slope * (x[i] - mean));
    }
}

// Operands: the gradients of the weight and of the bias, that of y, x, mean, 1 / std.
KERNEL(norm_weight_gradient) {
    const Index rows = op.size[2], width = op.size[3], lines = (width + 15) / 16;
    const Index begin = 16 * share.begin(lines), end = smaller(width, 16 * share.end(lines));
    float *of_weight = op.operand[0].floats(), *of_bias = op.operand[1].floats();
    for (Index i = begin; i < end; ++i) of_weight[i] = of_bias[i] = 0;
    for (Index row = 0; row < rows; ++row) {
        const float *dy = op.operand[2].floats() + row * width, *x = op.operand[3].floats() + row * width;
        const float mean = op.operand[4].data ? op.operand[4].floats()[row] : 0, gain = op.operand[5].floats()[row];
#pragma omp simd
        for (Index i = begin; i < end; ++i) of_weight[i] += dy[i] * (x[i] - mean) * gain, of_bias[i] += dy[i];
    }
}
