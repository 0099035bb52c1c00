// Sums, maxima and running totals along the middle axis of a dense (outer, length, inner) array, and norms of rows.

// Adds by halves. A compiler's own reduction adds the lanes one by one, which takes longer than a short row does.
template <int Count>
INLINE float sum_of_lanes(const float* lanes) {
    if constexpr (Count == 1) return lanes[0];
    else {
        typedef float Half __attribute__((vector_size(2 * Count), aligned(4), may_alias));
        const Half sums = reinterpret_cast<const Half*>(lanes)[0] + reinterpret_cast<const Half*>(lanes)[1];
        return sum_of_lanes<Count / 2>(reinterpret_cast<const float*>(&sums));
    }
}

// Sums term(at) over the places of a row. For each of its vectors and each number left, at(array) gives what is there.
template <class Term>
INLINE float row_total(Index count, Term term) {
    Vector sums = {};
    Index i = 0;
    for (; i + LANES <= count; i += LANES) sums += term([i](const float* x) { return *reinterpret_cast<const Vector*>(x + i); });
    float sum = count < LANES ? 0 : sum_of_lanes<LANES>(reinterpret_cast<float*>(&sums));
    for (; i < count; ++i) sum += term([i](const float* x) { return x[i]; });
    return sum;
}

// In pieces, so that rounding does not build up.
INLINE float total(const float* x, Index count) {
    double whole = 0;
    for (Index start = 0; start < count; start += BLOCK)
        whole += row_total(smaller(BLOCK, count - start), [&](auto at) { return at(x + start); });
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
    for_each_slice(op, share, 1, [&](float* result, const float* x, Index) { *result = total(x, op.size[2]); });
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
template <bool WithSilu>
INLINE void normalise(const Instruction& op, Share share) {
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
            means[first + r] = mean[r] = inverse_width * total(x + r * width, width);
        for (Index r = 0; r < count; ++r) {
            const auto square = [&](auto at) { return (at(x + r * width) - mean[r]) * (at(x + r * width) - mean[r]); };
            gains[first + r] = 1 / root(inverse_width * row_total(width, square) + epsilon);
        }
        for (Index r = 0; r < count; ++r) {
            const float center = mean[r], gain = gains[first + r];
#pragma omp simd
            for (Index i = 0; i < width; ++i) {
                const float normed = (x[r * width + i] - center) * gain * weight[i] + bias[i];
                y[r * width + i] = WithSilu ? normed * sigmoid(normed) : normed;
            }
        }
    }
}

KERNEL(norm) { normalise<false>(op, share); }
KERNEL(norm_silu) { normalise<true>(op, share); }

// Operands: the gradient of x, that of y, x, mean, 1 / std, weight. With SiLU, the gradient of y is a result, which may be
// absent, and two more follow: the bias, and the gradient of silu(y).
template <bool WithSilu>
INLINE void differentiate_norm(const Instruction& op, Share share) {
    const Index rows = op.size[2], width = op.size[3];
    const float *means = op.operand[3].floats(), *weight = op.operand[5].floats(), inverse_width = 1.f / width;
    for (Index first = share.begin(rows), end = share.end(rows); first < end; first += 8) {
        const Index count = smaller<Index>(8, end - first);
        const float *x = op.operand[2].floats() + first * width, *gains = op.operand[4].floats() + first;
        float *dx = op.operand[0].floats() + first * width, shifts[8], slopes[8];
        float* dy = op.operand[1].data ? op.operand[1].floats() + first * width : dx;
        for (Index r = 0; WithSilu && r < count; ++r) {
            const float mean = means ? means[first + r] : 0, gain = gains[r], *bias = op.operand[6].floats();
            const float* above = op.operand[7].floats() + (first + r) * width;
#pragma omp simd
            for (Index i = 0; i < width; ++i)
                dy[r * width + i] = above[i] * silu_slope((x[r * width + i] - mean) * gain * weight[i] + bias[i]);
        }
        for (Index r = 0; r < count; ++r) {
            const float mean = means ? means[first + r] : 0;
            const auto weighted = [&](auto at) { return at(dy + r * width) * at(weight); };
            const auto moment = [&](auto at) { return weighted(at) * (at(x + r * width) - mean); };
            shifts[r] = means ? inverse_width * row_total(width, weighted) : 0;
            slopes[r] = gains[r] * gains[r] * inverse_width * row_total(width, moment);
        }
        for (Index r = 0; r < count; ++r) {
            const float mean = means ? means[first + r] : 0, gain = gains[r], shift = shifts[r], slope = slopes[r];
#pragma omp simd
            for (Index i = 0; i < width; ++i)
                dx[r * width + i] = gain * (dy[r * width + i] * weight[i] - shift - slope * (x[r * width + i] - mean));
        }
    }
}

KERNEL(norm_input_gradient) { differentiate_norm<false>(op, share); }
KERNEL(norm_silu_gradient) { differentiate_norm<true>(op, share); }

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
